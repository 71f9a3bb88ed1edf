# Every probe, into one result. A key under `bandwidth` or `metadata` here overrides each preset's own.
model: {name: acceptance}
run:
  probes: [checkpoint_writes, large_reads, random_reads, small_files, shared_directory, random_writes, reads_during_writes]
