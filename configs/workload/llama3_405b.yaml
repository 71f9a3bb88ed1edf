# MLPerf Storage checkpointing, 405B parameters: 512 ranks, 5,292 GiB a checkpoint.
framework: pytorch
workflow: {generate_data: false, train: false, checkpoint: true}

model:
  name: llama_405b
  type: transformer
  num_layers: 126
  model_datatype: fp16
  optimizer_datatype: fp32
  parallelism: {tensor: 8, pipeline: 32, zero_stage: 1}
  transformer:
    hidden_size: 16384
    ffn_hidden_size: 53248
    num_attention_heads: 128
    num_kv_heads: 8
    vocab_size: 128256

checkpoint:
  checkpoint_folder: checkpoints/llama_405b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
