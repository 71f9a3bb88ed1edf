"""Private: the subcommands of `dlio`. They parse flags and print; the work is done in the layers below."""
