# DLIO's name for llama3_1t.
defaults: [llama3_1t, _self_]
