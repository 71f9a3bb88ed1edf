"""Private: the checkpoint benchmark."""
