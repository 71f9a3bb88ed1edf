# MLPerf Storage training: dlrm on B200.
defaults: [dlrm_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 12288
  read_threads: 0
  prefetch_size: 0
  file_shuffle: seed

train: {epochs: 2, computation_time: 0.000375}
metric: {au: 0.7}
