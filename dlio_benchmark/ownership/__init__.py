"""Private: what the benchmark may replace or remove, and when. docs/your-data.md states it for users."""
