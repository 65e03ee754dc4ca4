"""From a program over axes to writes over dims, in each variant that may be fastest."""
