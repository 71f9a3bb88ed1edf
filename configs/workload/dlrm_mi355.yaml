# MLPerf Storage training: dlrm on MI355.
defaults: [dlrm_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 18432
  read_threads: 4
  file_shuffle: seed

train: {epochs: 1, computation_time: 0.0005625}
metric: {au: 0.7}
