# DLIO's Llama 2 7B, under ZeRO stage 1.
defaults: [llama3_8b, _self_]
model:
  name: llama_7b
  parallelism: {zero_stage: 1}
  transformer: {ffn_hidden_size: 11008, num_kv_heads: 32, vocab_size: 32000}
checkpoint: {checkpoint_folder: checkpoints/llama_7b}
