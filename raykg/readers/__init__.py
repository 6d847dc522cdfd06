"""Turns files and objects in memory into Arrow record batches of triples. Start at `pieces.open_input`."""
