"""The intermediate representation: one shared expression graph over named axes."""
