# DLIO's Llama 2 7B, under ZeRO stage 3.
defaults: [llama_7b, _self_]
model:
  name: llama_7b_zero3
  parallelism: {zero_stage: 3}
checkpoint: {checkpoint_folder: checkpoints/llama_7b_zero3}
