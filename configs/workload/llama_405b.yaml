# DLIO's name for llama3_405b.
defaults: [llama3_405b, _self_]
