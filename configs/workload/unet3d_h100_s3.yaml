# DLIO's unet3d on H100, in a bucket.
defaults: [unet3d_a100_s3, _self_]
train: {epochs: 7, computation_time: 0.323}
