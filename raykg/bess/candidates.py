"""The negative samplers that take given triples: candidates to rank against, and known triples to mask."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.bess.draws import CandidateDraws
from raykg.bess.layout import SIDES
from raykg.bess.negative_samplers import (
    BuiltInNegativeSampler,
    DrawRule,
    PlaceholderNegativeSampler,
    ShardedNegativeSampler,
)
from raykg.graph.partitioned import KnownTriples, PartitionedTripleSet
from raykg.graph.shards import HEAD, TAIL, Column, PerTriple, map_rows, other_end
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import NO_CANDIDATE, longest_run, spread


class TripleBasedShardedNegativeSampler(BuiltInNegativeSampler):
    """Serves given candidates, each from its own shard. Every shard's run is padded to the longest, and masked.

    Args:
        negative_heads: [1 or triple, candidate] in global ids, such as the partitioned set's `neg_heads`. One row is
            shared by all triples, and -1 is padding. It may be None if the scheme replaces no heads.
        negative_tails: The same for tails.
        sharding: That of the triples.
        corruption_scheme: "h" replaces heads, "t" tails, and "ht" each in half of the triples.
        seed: It changes no batch, since nothing is drawn.
        mask_on_gather: Give `negative_mask` the axes of `negative`, for masking before the exchange between devices.
        return_sort_idx: Add `negative_sort_idx`, the stable order that sorts each triple's candidates by shard.

    Raises:
        ValueError: If a side that is replaced has no candidates, an id is out of range, or the sides' shapes clash.
    """

    def __init__(
        self,
        negative_heads: Any,
        negative_tails: Any,
        sharding: Sharding,
        corruption_scheme: str,
        seed: int,
        mask_on_gather: bool = False,
        return_sort_idx: bool = False,
    ) -> None:
        super().__init__(corruption_scheme, seed)
        self.sharding = checks.instance("sharding", sharding, Sharding)
        self.mask_on_gather = checks.flag("mask_on_gather", mask_on_gather)
        self.return_sort_idx = checks.flag("return_sort_idx", return_sort_idx)
        given = {HEAD: ("negative_heads", negative_heads), TAIL: ("negative_tails", negative_tails)}
        sides = SIDES[corruption_scheme]
        lists = [_checked(*given[side], sharding, corruption_scheme) for side in sides]
        shapes = " and ".join(str(list(rows.shape)) for rows in lists)
        if len({len(rows) for rows in lists} - {1}) > 1:
            raise ValueError(f"negative_heads and negative_tails must have one row or equally many, not {shapes}")
        if return_sort_idx and len({rows.shape[1] for rows in lists}) > 1:
            raise ValueError(f"return_sort_idx needs equally many head and tail candidates, not {shapes}")

        n_rows, n_candidates = (max(rows.shape[axis] for rows in lists) for axis in (0, 1))
        width = max(1, *(_width(rows, sharding) for rows in lists))
        lists = [map_rows(partial(_widened, n_candidates), rows) for rows in lists]
        lists = [rows if len(rows) == n_rows else np.broadcast_to(rows, (n_rows, n_candidates)) for rows in lists]
        self.flat_negative_format = n_rows == 1
        tables = sharding.entity_to_shard, sharding.entity_to_idx
        if self.flat_negative_format:
            shared = np.concatenate([np.asarray(rows) for rows in lists])
            by_shard = spread(shared, *tables, sharding.n_shard, width)
            draws = CandidateDraws(width, True, True, n_candidates, *tables, shared, by_shard)
            self.draw_rule = DrawRule(draws, data_digest=digest(shared))
        else:
            draws = CandidateDraws(width, False, True, n_candidates, *tables, None, None)
            self.draw_rule = DrawRule(draws, dict(zip(sides, lists)), NO_CANDIDATE, digest(None))


def _checked(name: str, candidates: Any, sharding: Sharding, scheme: str) -> PerTriple:
    rows = candidates if isinstance(candidates, Column) else np.atleast_2d(checks.rectangular(name, candidates))
    if candidates is None or 0 in rows.shape:
        raise ValueError(f"corruption_scheme {scheme!r} needs {name}, but there are none")
    return map_rows(
        partial(checks.ids, name, shape=("1 or triple", "candidate"), limit=sharding.n_entity, padded=True), rows
    )


def _width(rows: PerTriple, sharding: Sharding) -> int:
    """The most candidates that any row has on one shard."""
    measure = partial(_longest_run, sharding)
    return max(rows.shards.summarise(measure, rows)) if isinstance(rows, Column) else measure(rows)


def _longest_run(sharding: Sharding, rows: Array) -> int:
    return longest_run(rows, sharding.entity_to_shard, sharding.n_shard)


def _widened(width: int, rows: Array) -> Array:
    missing = width - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, missing)), constant_values=NO_CANDIDATE) if missing else rows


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
        ends = [other_end(side) for side in SIDES[self.corruption_scheme]]
        if {"head": HEAD, "tail": TAIL}.get(triples.dummy) in ends:
            raise ValueError(
                f"these queries have no {triples.dummy}, so corruption_scheme {self.corruption_scheme!r} leaves no "
                f"triple to look up; use {triples.dummy[0]!r}"
            )
        return KnownTriples(self._known, triples, ends)
