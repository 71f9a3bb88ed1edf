"""Private: whether a figure is the storage's, and what limited it. docs/trust.md states the rules for users."""
