# Like loading data while a checkpoint lands: large reads, while each rank also writes and syncs.
defaults: [large_reads, _self_]
model: {name: reads_during_writes}
bandwidth:
  name: reads_during_writes
  background_writes: true
