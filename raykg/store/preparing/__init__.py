"""The driver of `prepare`, and the writing of a store's files. No task holds more than a small share of the graph."""
