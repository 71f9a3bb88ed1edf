"""Private: the results of other tools, translated into the shape of our summary.json."""
