# The same small files, with every rank in one directory.
defaults: [small_files, _self_]
model: {name: shared_directory}
metadata:
  name: shared_directory
  directory_per_rank: false
