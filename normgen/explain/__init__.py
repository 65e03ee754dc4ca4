"""What a pass costs at the sizes of one call, and why, where that is much."""
