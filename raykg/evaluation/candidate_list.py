"""The entities that one worker scores queries against."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from raykg import checks
from raykg.evaluation.workers import Workers
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array

ABSENT = -1


class CandidateList:
    """Distinct entities, in order of type and then of id. A *place* is a position in this list.

    Args:
        n_entity: The graph's number of entities.
        listed: The user's array of candidates, or None for all entities.
        own: The user's `own_entities`, or None. A plain list of all entities takes no memory.
        types: int [entity], if queries are ranked within their answer's type. Otherwise all are of type 0.

    Attributes:
        is_divided: Whether the workers divide the candidates, and so must all go through all queries.
    """

    def __init__(self, n_entity: int, listed: Any, own: Any, types: Array | None = None) -> None:
        self._n_entity, self._types, self.is_divided = n_entity, types, own is not None
        ids = None if listed is None else _checked_ids("candidates", listed, n_entity)
        if ids is not None and not len(ids):
            raise ValueError("candidates must have at least one entity id")
        self._checksum_of_all = _checksum_below(n_entity) if ids is None else _checksum(ids)
        if own is not None:
            own = _checked_ids("own_entities", own, n_entity)
            ids = own if ids is None else own[find(ids, own) != ABSENT]
        self._own_checksum = self._checksum_of_all if ids is None else _checksum(ids)
        if ids is None and types is not None:
            ids = np.arange(n_entity)
        self._keys = None if ids is None else np.sort(self._keys_of(ids))

    def longest_by_type(self, workers: Workers) -> Array:
        """[type]: the most candidates that any worker has. It also checks that the workers' lists fit together."""
        workers.agree({"own_entities": self.is_divided, "candidates": self._checksum_of_all})
        n_types = 1 if self._types is None else int(self._types.max()) + 1
        own_sizes = [len(self.places_of_type(entity_type)) for entity_type in range(n_types)]
        checksums, sizes = zip(*workers.gather((self._own_checksum, own_sizes)))
        total = [sum(parts) % 2**64 for parts in zip(*checksums)]
        if self.is_divided and total != self._checksum_of_all:
            raise ValueError(
                f"own_entities must give each of the {self._checksum_of_all[0]:,} candidates to exactly one rank, but "
                f"some are missing or shared: the {workers.size} rank(s) own {total[0]:,} in all. Give each rank "
                "its table's own_entities; to rank against only some entities, give those as candidates"
            )
        return np.asarray(np.max(sizes, axis=0))

    def types_of(self, entities: Array) -> Array:
        """int64, in the shape of `entities`."""
        return np.zeros_like(entities, np.int64) if self._types is None else self._types[entities].astype(np.int64)

    def places_of(self, entities: Array) -> Array:
        """int64: each entity's place, or ABSENT."""
        return entities.astype(np.int64) if self._keys is None else find(self._keys, self._keys_of(entities))

    def places_of_type(self, entity_type: int) -> range:
        """The places that hold one type."""
        if self._keys is None:
            return range(self._n_entity)
        return range(*self._keys.searchsorted([entity_type * self._n_entity, (entity_type + 1) * self._n_entity]))

    def entities_at(self, places: range) -> Array:
        """int64 global ids."""
        if self._keys is None:
            return np.arange(places.start, places.stop, dtype=np.int64)
        return np.asarray(self._keys[places.start : places.stop] % self._n_entity)

    def _keys_of(self, entities: Array) -> Array:
        return np.asarray(self.types_of(entities) * self._n_entity + entities)


def check_suits_both_sides(graph: WholeGraph, triples: Array, candidates: Any) -> None:
    """Raises a `ValueError` if the candidates are those of one end of `triples`, as diseases are for "treats".

    The other end would be ranked among entities that it is trivial to beat. A sample of all entities passes, since it
    holds about the same share of the heads as of the tails.
    """
    is_listed = np.zeros(graph.n_entity, np.bool_)
    is_listed[_checked_ids("candidates", candidates, graph.n_entity)] = True
    is_asked = np.bincount(triples[:, 1], minlength=graph.n_relation_type) > 0
    is_at_end = np.zeros((2, graph.n_entity), np.bool_)  # as the tail, or the head, of any relation that is asked about
    for split in graph.splits:
        for known, _ in graph.iter_triples(split):
            heads, _, tails = known[is_asked[known[:, 1]]].T
            is_at_end[0, tails] = is_at_end[1, heads] = True

    # [end, group]: how many distinct entities there are, and are listed. The groups are each relation, and then all.
    sizes, listed = np.zeros((2, 2, graph.n_relation_type + 1))
    for end, column in enumerate((2, 0)):
        entities, relations = np.divmod(
            sorted_distinct(triples[:, column].astype(np.int64) << 32 | triples[:, 1]), 1 << 32
        )
        sizes[end, :-1] = np.bincount(relations, minlength=graph.n_relation_type)
        listed[end, :-1] = np.bincount(relations, is_listed[entities], graph.n_relation_type)
    sizes[:, -1], listed[:, -1] = is_at_end.sum(1), (is_at_end & is_listed).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares, fair = listed / sizes, listed.sum(0) * sizes / sizes.sum(0)
        # Chernoff's bound on the chance that a sample of all entities is as one-sided as this, in any group.
        is_unlikely = np.exp(np.nansum(listed * np.log(fair / listed), 0)) * is_asked.sum() < 1e-3
    fewest, most = shares.min(0), shares.max(0)
    is_one_sided = (fewest == 0) & (most == 1) & is_unlikely
    is_one_sided[-1] = fewest[-1] < most[-1] / 10 and (most[-1] == 1 or is_unlikely[-1])
    if is_one_sided.any():
        group = int(np.flatnonzero(is_one_sided)[-1])
        labels, what = graph.relation_dict, "the split's relations"
        if group < graph.n_relation_type:
            what = f"the relation {group if labels is None else labels[group]!r} in the split"
        suited, other = ("tail", "head") if shares[0, group] > shares[1, group] else ("head", "tail")
        raise ValueError(
            f"candidates has {most[group]:.0%} of the {suited}s of {what} but {fewest[group]:.0%} of the {other}s, so "
            f"{other}s would be ranked among {suited}s, and look far better than they are. Evaluate one side at a "
            f"time, each with its own candidates, as in sides=[{suited!r}]; or give candidates='type'"
        )


def sorted_distinct(values: Array) -> Array:
    """Integers in ascending order, each once. `numpy.unique` hashes them first, which is many times slower."""
    ascending = np.sort(values)
    return np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])


def find(ascending: Array, wanted: Array) -> Array:
    """int64: where each of `wanted` is in `ascending`, or ABSENT. NaN, a missing value, finds NaN."""
    if not len(ascending):
        return np.full(wanted.shape, ABSENT, np.int64)
    places = np.minimum(ascending.searchsorted(wanted), len(ascending) - 1)
    is_found = ascending[places] == wanted
    if wanted.dtype.kind == "f":
        is_found |= np.isnan(wanted) & np.isnan(ascending[places])
    return np.where(is_found, places, ABSENT)


def _checked_ids(name: str, values: Any, n_entity: int) -> Array:
    values = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    return sorted_distinct(checks.ids(name, values, ("entity",), n_entity))


def _checksum(ids: Array) -> list[int]:
    """The ids' count, sum and sum of squares, modulo 2**64. Those of disjoint lists add up to those of their union."""
    wide = ids.astype(np.uint64)
    return [len(wide), int(wide.sum()), int(wide @ wide)]


def _checksum_below(n: int) -> list[int]:
    """`_checksum(numpy.arange(n))`, without the array."""
    return [n, n * (n - 1) // 2, n * (n - 1) * (2 * n - 1) // 6 % 2**64]
