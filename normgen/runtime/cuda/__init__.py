"""NVIDIA GPUs, through the driver alone, so that any array library can use them."""
