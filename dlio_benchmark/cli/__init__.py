"""Private: the two programs. Command lines in, exit statuses out."""
