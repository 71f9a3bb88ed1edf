"""Private: summary.json as types. Our runs and the readers of other tools' results both build them."""
