"""Private: checkpoints of real tensors, written and read by PyTorch or safetensors."""
