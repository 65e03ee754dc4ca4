"""Binds the arguments of a call, compiles and caches its kernels, and launches them."""
