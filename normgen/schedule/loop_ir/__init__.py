"""What a kernel computes, and which thread and loop has each element."""
