# MLPerf Storage checkpointing, 8B parameters: 8 ranks, 104.7 GiB a checkpoint.
framework: pytorch
workflow: {generate_data: false, train: false, checkpoint: true}

model:
  name: llama_8b
  type: transformer
  num_layers: 32
  model_datatype: fp16
  optimizer_datatype: fp32
  parallelism: {tensor: 1, pipeline: 1, zero_stage: 3}
  transformer:
    hidden_size: 4096
    ffn_hidden_size: 14336
    num_attention_heads: 32
    num_kv_heads: 8
    vocab_size: 128256

checkpoint:
  checkpoint_folder: checkpoints/llama_8b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
