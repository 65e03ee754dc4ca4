"""From tiled stages to CUDA text and launches."""
