"""How fast each GPU is."""
