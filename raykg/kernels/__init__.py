"""What actors run to make batches of triples. Nothing here imports torch or Ray."""
