"""Private: from the text that users write to frozen, checked settings."""
