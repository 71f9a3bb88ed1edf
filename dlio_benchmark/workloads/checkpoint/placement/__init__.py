"""Private: where a checkpoint goes, and when it is durable."""
