"""Private: a model as a list of tensors, and each rank's share of them."""
