"""Private: finding what changed between versions of a state by hashing it, storing that, and rebuilding it."""
