# MLPerf Storage training: flux on MI355.
defaults: [flux_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 72
  read_threads: 8
  file_shuffle: seed

train: {epochs: 1, computation_time: 2.025}
metric: {au: 0.9}
