"""Samplers and the loader, as a trainer sees them."""
