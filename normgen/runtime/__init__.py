"""Takes a call to its launches. It imports no array library but NumPy."""
