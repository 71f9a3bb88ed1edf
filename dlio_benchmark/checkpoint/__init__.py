"""Private: what a checkpoint consists of, and how it is recorded on storage."""
