"""Private: result files."""
