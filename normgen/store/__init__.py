"""What is on disk: the cache, tuning results and compiled packages."""
