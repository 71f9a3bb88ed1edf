# MLPerf Storage training: unet3d on A100.
defaults: [unet3d_datagen, _self_]
workflow: {generate_data: false, train: true}

reader:
  data_loader: pytorch
  batch_size: 7
  read_threads: 4
  file_shuffle: seed
  sample_shuffle: seed

train: {epochs: 5, computation_time: 0.636}
metric: {au: 0.9}
checkpoint: {checkpoint_folder: checkpoints/unet3d, checkpoint_after_epoch: 5, epochs_between_checkpoints: 2}
