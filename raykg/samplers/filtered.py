"""The negative sampler that masks false negatives."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.batches.bess.grid import SIDES
from raykg.graph.known import KnownTriples
from raykg.graph.partition import HEAD, TAIL, other_end
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.samplers.negative import PlaceholderNegativeSampler, ShardedNegativeSampler


class FilteredNegativeSampler(checks.FixedSettings, ShardedNegativeSampler):
    """The draws of `sampler`, unchanged, with `negative_mask` false wherever the corrupted triple is known.

    The mask is exact, and has a row for each triple even if the negatives are shared.

    Args:
        sampler: Any other negative sampler. What it masks stays masked.
        known: [triple, 3] in global ids, or a list of partitioned sets. By default, the set being sampled. If
            that set has inverse relations, the inverses of the known triples are known too.

    Raises:
        ValueError: If `sampler` draws nothing, or is filtered already.
    """

    _fixed = ("sampler", "corruption_scheme", "local_sampling", "flat_negative_format", "seed")

    def __init__(self, sampler: ShardedNegativeSampler, known: Any = None) -> None:
        if type(self).__call__ is not FilteredNegativeSampler.__call__:
            raise TypeError(f"actors filter without {type(self).__name__}.__call__; override the wrapped sampler's")
        self.sampler = checks.instance("sampler", sampler, ShardedNegativeSampler)
        if isinstance(sampler, PlaceholderNegativeSampler):
            raise ValueError("a PlaceholderNegativeSampler draws nothing to filter; use AnswerLists for known answers")
        if isinstance(sampler, FilteredNegativeSampler):
            raise ValueError("sampler is filtered already; give one filter a list of all the known sets")
        self._known = np.asarray(known).copy() if hasattr(known, "__array__") else known
        self.corruption_scheme = checks.choice("corruption_scheme", getattr(sampler, "corruption_scheme", None), SIDES)
        self.local_sampling, self.flat_negative_format = sampler.local_sampling, sampler.flat_negative_format
        self.seed = sampler.seed

    def __call__(self, sample_idx: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        """Raises a TypeError, since only a batch sampler's plan has the index that filtering needs."""
        raise TypeError("a FilteredNegativeSampler needs the actors' index, so it must be the outermost sampler")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.sampler!r}{', known=...' * (self._known is not None)})"

    def known_for(self, triples: PartitionedTripleSet) -> KnownTriples:
        """Returns the known triples, partitioned for the actors that sample `triples`."""
        kept = [other_end(side) for side in SIDES[self.corruption_scheme]]
        if {"head": HEAD, "tail": TAIL}.get(triples.dummy) in kept:
            raise ValueError(
                f"these queries have no {triples.dummy}, so corruption_scheme {self.corruption_scheme!r} leaves no "
                f"triple to look up; use {triples.dummy[0]!r}"
            )
        return KnownTriples(self._known, triples, kept)
