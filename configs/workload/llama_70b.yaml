# DLIO's 70B model under ZeRO stage 1, on a multiple of 32 ranks.
defaults: [llama3_70b, _self_]
model:
  parallelism: {pipeline: 4, zero_stage: 1}
