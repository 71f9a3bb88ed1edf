# MLPerf Storage checkpointing, 1T parameters: 1,024 ranks, 15,427 GiB a checkpoint.
framework: pytorch
workflow: {generate_data: false, train: false, checkpoint: true}

model:
  name: llama_1t
  type: transformer
  num_layers: 128
  model_datatype: fp16
  optimizer_datatype: fp32
  parallelism: {tensor: 8, pipeline: 64, zero_stage: 1}
  transformer:
    hidden_size: 25872
    ffn_hidden_size: 98304
    num_attention_heads: 192
    num_kv_heads: 32
    vocab_size: 128256

checkpoint:
  checkpoint_folder: checkpoints/llama_1t
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
