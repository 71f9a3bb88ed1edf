"""Private: training data. Formats know nothing of back ends, nor back ends of formats."""
