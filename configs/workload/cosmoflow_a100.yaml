# MLPerf Storage training: cosmoflow on A100.
defaults: [cosmoflow_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: tensorflow
  batch_size: 1
  read_threads: 4
  file_shuffle: seed
  sample_shuffle: seed

train: {epochs: 5, computation_time: 0.00551}
metric: {au: 0.7}
