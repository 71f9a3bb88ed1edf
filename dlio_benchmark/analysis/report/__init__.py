"""Private: the HTML report."""
