# MLPerf Storage training: resnet50 on A100.
defaults: [resnet50_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: tensorflow
  batch_size: 400
  read_threads: 8

train: {epochs: 5, computation_time: 0.435}
metric: {au: 0.9}
