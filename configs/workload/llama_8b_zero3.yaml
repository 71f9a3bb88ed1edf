# DLIO's name for llama3_8b.
defaults: [llama3_8b, _self_]
model: {name: llama_8b_zero3}
checkpoint: {checkpoint_folder: checkpoints/llama_8b_zero3}
