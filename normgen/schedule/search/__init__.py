"""Divides a lowered program into kernels, and chooses the cheapest division."""
