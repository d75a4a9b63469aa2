"""The checks. Each calls one export, on inputs that are clear of the edges of its decisions."""
