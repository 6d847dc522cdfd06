"""The loaders, their pool of actors, and the consumer's end of the ring."""
