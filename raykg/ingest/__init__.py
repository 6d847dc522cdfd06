"""Turns an input into triples of ids. Nothing here imports Ray."""
