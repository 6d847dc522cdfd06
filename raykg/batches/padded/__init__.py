"""Variable-length samples: their sources, sorting by length, and padding. Nothing here imports torch or Ray."""
