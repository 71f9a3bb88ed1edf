# Like restoring a checkpoint or streaming shards: large sequential reads, on a host that did not write them.
model: {name: large_reads}
bandwidth:
  name: large_reads
  write: false
  prepare: true
  block_size: 4GiB
  transfer_size: 16MiB
  iterations: 3
