"""Checks and times contestants, in worker processes."""
