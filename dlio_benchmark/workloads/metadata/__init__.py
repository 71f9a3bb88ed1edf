"""Private: the metadata probe, as mdtest does it."""
