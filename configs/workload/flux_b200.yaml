# MLPerf Storage training: flux on B200.
defaults: [flux_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 48
  read_threads: 8
  file_shuffle: seed

train: {epochs: 1, computation_time: 1.35}
metric: {au: 0.9}
