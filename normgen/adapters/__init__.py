"""One adapter for each array library, named as its package is, and imported when its first array comes."""
