"""Private: the kernel's counters, and which of them lie between a host and a storage."""
