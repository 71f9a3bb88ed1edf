"""Private: the timed workloads, and the job that surrounds them."""
