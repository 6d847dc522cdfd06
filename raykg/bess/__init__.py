"""BESS batches: sharded triples and negatives, with their samplers, layout and stages."""
