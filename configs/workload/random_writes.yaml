# Like logs, indexes and key-value caches: small writes at random offsets. O_DIRECT, since a cache would merge them.
model: {name: random_writes}
bandwidth:
  name: random_writes
  read: false
  block_size: 4GiB
  transfer_size: 4KiB
  random: true
  direct: true
  queue_depth: 32
  deadline: 20s
  iterations: 3
