"""Private: clocks, and counts that add up over threads and ranks."""
