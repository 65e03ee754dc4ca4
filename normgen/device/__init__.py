"""Compiles kernels and launches them. It knows no op."""
