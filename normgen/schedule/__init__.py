"""From a program, its sizes and strides, and a target to tiled stages."""
