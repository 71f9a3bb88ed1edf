"""Private: what surrounds any workload: its context, timed spans, locks, ownership and cache eviction."""
