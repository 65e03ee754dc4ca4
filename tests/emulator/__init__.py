"""Runs generated CUDA text on the CPU, so that kernels are tested where there is no GPU."""
