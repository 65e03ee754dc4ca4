"""What a tiled stage costs, worked out without a GPU."""
