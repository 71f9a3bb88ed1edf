# DLIO's unet3d on V100, in a bucket.
defaults: [unet3d_a100_s3, _self_]
dataset: {format: npy}
reader: {batch_size: 4}
train: {computation_time: 1.3604}
