"""Private: what surrounds any workload: its context, timed spans, records and cache eviction."""
