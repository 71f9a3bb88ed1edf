# Cosmology: one mid-sized sample in each file.
model: {name: cosmoflow}
framework: tensorflow
workflow: {generate_data: true, train: false, checkpoint: false}

dataset:
  data_folder: data/cosmoflow
  format: tfrecord
  num_files_train: 524288
  num_samples_per_file: 1
  record_length_bytes: 2828486
  record_length_bytes_stdev: 71311
