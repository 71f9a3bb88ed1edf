"""Private: result files in, answers out. Nothing here needs MPI."""
