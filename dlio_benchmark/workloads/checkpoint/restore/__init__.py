"""Private: finding checkpoints, and reading them back."""
