# A mixture of experts, 46.7B parameters: 609 GiB a checkpoint, on any multiple of 8 ranks. It is not one of MLPerf's.
defaults: [llama3_8b, _self_]

model:
  name: mixtral_8x7b
  model_datatype: bf16
  parallelism: {expert: 8, zero_stage: 1}
  transformer: {vocab_size: 32000, num_experts: 8}

checkpoint:
  checkpoint_folder: checkpoints/mixtral_8x7b
