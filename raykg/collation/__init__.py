"""Batches as dicts of tensors, and joining samples into them outside a loader."""
