"""Variable-length samples: their sources, sorting by length, and padding."""
