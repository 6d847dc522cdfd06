"""The distributions that `TripleLoader` takes as `negatives`, alone or in a list.

Each is an exact distribution over the whole graph. Draws are with replacement, and each entry of a list has a random
stream of its own.
"""

from raykg.batches.plain.negatives.custom import Custom
from raykg.batches.plain.negatives.in_batch import InBatch
from raykg.batches.plain.negatives.pools import FromTable, SameRelation, SameType
from raykg.batches.plain.negatives.uniform import Uniform
from raykg.batches.plain.negatives.weighted import Weighted

__all__ = ["Custom", "FromTable", "InBatch", "SameRelation", "SameType", "Uniform", "Weighted"]
