# Image classification: many samples in each file.
model: {name: resnet50, type: cnn}
framework: tensorflow
workflow: {generate_data: true, train: false, checkpoint: false}

dataset:
  data_folder: data/resnet50
  format: tfrecord
  num_files_train: 1024
  num_samples_per_file: 1251
  record_length_bytes: 114660.07
