"""The families of tilings. Each says which elements of a stage a thread owns, by geometry alone."""
