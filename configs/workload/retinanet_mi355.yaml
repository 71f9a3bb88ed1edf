# MLPerf Storage training: retinanet on MI355.
defaults: [retinanet_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 36
  read_threads: 8
  file_shuffle: seed
  sample_shuffle: seed

train: {epochs: 8, computation_time: 0.071325}
metric: {au: 0.85}
