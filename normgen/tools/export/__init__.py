"""Stand-alone CUDA files, with a C launcher for each pass of an op."""
