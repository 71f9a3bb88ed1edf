"""Private: the one rule for what the benchmark may replace or remove. docs/your-data.md states it for users."""
