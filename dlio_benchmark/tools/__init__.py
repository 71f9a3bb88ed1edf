"""Private: the work behind `dlio diff` and `dlio clean`."""
