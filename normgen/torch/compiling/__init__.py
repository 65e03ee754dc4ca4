"""The `torch.compile` backend: runs the work between a graph's matrix products as ops."""
