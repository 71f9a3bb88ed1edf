# DLIO's resnet50 for TensorFlow's loader.
defaults: [resnet50_h100, _self_]
reader: {batch_size: 64}
train: {epochs: 1, computation_time: 0.098}
