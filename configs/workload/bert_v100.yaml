# DLIO's BERT on V100: large files of tiny records, with a checkpoint every 250 steps.
model: {name: bert, model_size_bytes: 4034713312}
framework: tensorflow
workflow: {generate_data: false, train: true, checkpoint: true}

dataset:
  data_folder: data/bert
  format: tfrecord
  file_prefix: part
  num_files_train: 500
  num_samples_per_file: 313532
  record_length_bytes: 2500

reader: {batch_size: 48, transfer_size: 256KiB, file_shuffle: seed, sample_shuffle: seed}
train: {computation_time: 0.968, total_training_steps: 1000, seed_change_epoch: false}
checkpoint: {checkpoint_folder: checkpoints/bert, steps_between_checkpoints: 250}
