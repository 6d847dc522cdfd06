"""Turns files and objects in memory into Arrow record batches of triples. Start at `inputs.open_input`."""
