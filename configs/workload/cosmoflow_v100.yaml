# DLIO's cosmoflow on V100.
defaults: [cosmoflow_datagen, _self_]
workflow: {generate_data: false, train: true}
model: {type: cnn}
reader: {read_threads: 4}
train: {epochs: 5, computation_time: 0.00936}
