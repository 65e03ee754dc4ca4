"""What is timed: ops with the shapes and dtypes of their tensors."""
