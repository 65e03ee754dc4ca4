"""Whole models: `benchmarks.training` times them under `patch`, and this package under the backend."""
