# Like saving a checkpoint: each rank streams one large file, and syncs it.
model: {name: checkpoint_writes}
bandwidth:
  name: checkpoint_writes
  read: false
  block_size: 4GiB
  transfer_size: 16MiB
  fsync: true
  iterations: 3
