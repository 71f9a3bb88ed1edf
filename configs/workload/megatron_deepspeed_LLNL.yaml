# DLIO's Megatron-DeepSpeed: small samples drawn at random from one large file, on a multiple of 32 ranks.
framework: pytorch
workflow: {generate_data: false, train: true, checkpoint: true}

model:
  name: megatron_deepspeed
  type: megatron_deepspeed
  model_size_bytes: 30102
  num_layers: 40
  layer_parameters: [52583936, 209715200]
  optimization_groups: [1009254400, 865075200, 793600]
  parallelism: {tensor: 4, pipeline: 8, zero_stage: 1}

dataset:
  data_folder: dataset/megatron-deepspeed
  format: mmap_indexed_binary
  num_files_train: 1
  num_samples_per_file: 277203535
  record_length_bytes: 2048

reader: {data_loader: pytorch, batch_size: 16, file_shuffle: seed, sample_shuffle: seed}
train: {epochs: 3, computation_time: 2.44, total_training_steps: 1000}
checkpoint: {checkpoint_folder: checkpoints/megatron-deepspeed, steps_between_checkpoints: 1000}
