# DLIO's name for llama3_70b.
defaults: [llama3_70b, _self_]
