"""Private: finding what changed between versions of a state, by hashing it chunk by chunk."""
