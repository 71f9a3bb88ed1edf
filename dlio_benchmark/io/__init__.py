"""Private: moving bytes: the payload, buffers, threads, and the storage back ends."""
