"""From a program over axes to writes over dims, in each of the ways that may be fastest."""
