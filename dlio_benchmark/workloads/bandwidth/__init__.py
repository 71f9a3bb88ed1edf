"""Private: the bandwidth probe, as IOR does it."""
