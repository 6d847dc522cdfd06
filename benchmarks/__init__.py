"""Measures raykg beside its peers. docs/performance.md has the figures and the methods."""
