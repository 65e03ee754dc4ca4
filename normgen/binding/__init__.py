"""From the arguments of a call to a checked job: shapes, strides, overlap and options. It holds no array."""
