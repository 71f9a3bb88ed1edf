# DLIO's own DLRM: one file of 1,024 samples, of 640 MiB each.
model: {name: dlrm}
framework: pytorch
workflow: {generate_data: false, train: true}

dataset:
  data_folder: data/dlrm
  format: indexed_binary
  num_files_train: 1
  num_files_eval: 1
  num_samples_per_file: 1024
  record_length_bytes: 640MiB

reader: {data_loader: pytorch, sample_shuffle: random}
train: {computation_time: 0.064296}
