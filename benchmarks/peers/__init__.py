"""The same ops in PyTorch and in other libraries."""
