# Like an image dataset: many small files, in a directory for each rank.
model: {name: small_files}
metadata:
  name: small_files
  items: 10000
  directories: false
  directory_per_rank: true
  write_size: 4KiB
  read_size: 4KiB
  fsync: true
  iterations: 3
