# DLIO's resnet50 on V100.
defaults: [resnet50_h100, _self_]
reader: {batch_size: 64, batch_size_eval: 128}
train: {computation_time: 0.195}
