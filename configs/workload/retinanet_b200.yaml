# MLPerf Storage training: retinanet on B200.
defaults: [retinanet_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 24
  read_threads: 8
  file_shuffle: seed
  sample_shuffle: seed

train: {epochs: 8, computation_time: 0.04755}
metric: {au: 0.85}
