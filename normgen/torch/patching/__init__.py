"""`patch`: runs the norm modules of an existing model as ops, in eager PyTorch."""
