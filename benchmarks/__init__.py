"""Times normgen against a copy of the same bytes and against other libraries. Needs a GPU and PyTorch."""
