"""The distributions that `TripleLoader` takes as `negatives`, alone or in a list.

Each is an exact distribution over the whole graph. Draws are with replacement, and each entry of a list has a random
stream of its own.
"""

from raykg.plain.distributions import Custom, FromTable, InBatch, SameRelation, SameType, Uniform, Weighted

__all__ = ["Custom", "FromTable", "InBatch", "SameRelation", "SameType", "Uniform", "Weighted"]
