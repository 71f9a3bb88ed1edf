"""Private: loops that choose the next run from the results so far, within one MPI job."""
