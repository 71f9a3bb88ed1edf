"""Private: what the bandwidth and metadata probes put on storage, and where."""
