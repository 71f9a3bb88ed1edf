"""Private: what is stored for a checkpoint."""
