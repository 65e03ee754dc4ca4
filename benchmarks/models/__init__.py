"""Whole models, and their training steps."""
