"""Rewrites of the IR that know nothing of sizes, strides or GPUs."""
