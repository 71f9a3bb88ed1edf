# Object detection: a million small pictures.
model: {name: retinanet, type: cnn}
framework: pytorch
workflow: {generate_data: true, train: false, checkpoint: false}

dataset:
  data_folder: data/retinanet
  format: jpeg
  num_files_train: 1170301
  num_samples_per_file: 1
  record_length_bytes: 322957
