"""Finds the norms of an existing model and runs them as normgen ops."""
