"""Private: where the tensors are in the files that frameworks write. No framework is loaded, and no pickle is run."""
