"""Private: generating a dataset, and emulated training that reads it."""
