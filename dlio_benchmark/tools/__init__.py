"""Private: the work behind `dlio diff`, `dlio dedup` and `dlio clean`."""
