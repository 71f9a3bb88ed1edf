# DLIO's DLRM on parquet files, in a folder.
model: {name: dlrm_s3dlio_file}
framework: pytorch
workflow: {generate_data: false, train: true}
storage: {storage_root: /mnt/test}

dataset:
  data_folder: /mnt/test/dlrm
  format: parquet
  num_files_train: 64
  num_samples_per_file: 1000000
  record_length_bytes: 1024

reader: {data_loader: pytorch, batch_size: 2048, read_threads: 8, prefetch_size: 0}
train: {computation_time: 0.000770031, seed_change_epoch: false}
