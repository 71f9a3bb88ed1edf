# DLIO's default: a toy, which runs when no workload is named.
model: {name: default}
framework: pytorch
workflow: {generate_data: false, train: true, evaluation: true}

dataset:
  data_folder: data/default
  format: npz
  record_length_bytes: 4096
  num_files_train: 64
  num_files_eval: 8
  num_subfolders_train: 2
  num_subfolders_eval: 2

reader: {data_loader: pytorch, batch_size: 4}
train: {epochs: 10, computation_time: 1.0}
evaluation: {eval_time: 0.5}
