"""Graphs that are sharded once and kept on disk, for each actor to open its own part."""
