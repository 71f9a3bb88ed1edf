# Like shuffled samples or embedding look-ups. O_DIRECT, since read-ahead would turn these into large reads.
model: {name: random_reads}
bandwidth:
  name: random_reads
  write: false
  prepare: true
  block_size: 4GiB
  transfer_size: 4KiB
  random: true
  direct: true
  queue_depth: 32
  deadline: 20s
  iterations: 3
