"""Private: one module for each subcommand of `dlio`."""
