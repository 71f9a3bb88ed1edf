"""Private: the commands that work on stored files: diff, dedup and clean."""
