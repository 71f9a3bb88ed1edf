# DLIO's unet3d on V100, with a checkpoint after the last epoch.
defaults: [unet3d_a100, _self_]
workflow: {checkpoint: true}
reader: {batch_size: 4}
train: {computation_time: 1.3604}
