"""A knowledge graph as arrays of global ids, one for each split."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.graph.vocabulary import Labels


class KGDataset:
    """The triples of a knowledge graph, by split. All ids are global, and all arrays read-only.

    Attributes:
        n_entity: Entity ids run from 0 to below this.
        n_relation_type: Relation ids run from 0 to below this.
        triples: For each split, int32 [triple, 3]: head, relation, tail.
        original_triple_ids: For each split, int64 [triple]: each triple's row in the input that was split at random.
            None if the input came in splits.
        entity_dict: Entity labels by id, or None.
        relation_dict: Relation labels by id, or None.
        type_offsets: Each entity type's first id, in order of id, or None. A type ends where the next begins.
        neg_heads: For some splits, int32 [1 or triple, candidate]: entities to rank the true head against. Or None.
        neg_tails: The same for tails.
    """

    def __init__(
        self,
        n_entity: int,
        n_relation_type: int,
        triples: Mapping[str, ArrayLike],
        original_triple_ids: Mapping[str, ArrayLike] | None = None,
        entity_dict: Iterable[str] | None = None,
        relation_dict: Iterable[str] | None = None,
        type_offsets: Mapping[str, int] | None = None,
        neg_heads: Mapping[str, ArrayLike] | None = None,
        neg_tails: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.n_entity = checks.integer("n_entity", n_entity, 1, checks.MAX_ID)
        self.n_relation_type = checks.integer("n_relation_type", n_relation_type, 1, checks.MAX_ID)
        limits = (self.n_entity, self.n_relation_type, self.n_entity)
        self.triples = {
            part: checks.ids(f"triples[{part!r}]", values, ("triple", 3), limits)
            for part, values in _named("triples", triples).items()
        }
        if not self.triples:
            raise ValueError("triples must have at least one split, such as {'train': array}")
        self.original_triple_ids = self._input_rows(original_triple_ids)
        self.entity_dict = _labels("entity_dict", entity_dict, "n_entity", self.n_entity)
        self.relation_dict = _labels("relation_dict", relation_dict, "n_relation_type", self.n_relation_type)
        self.type_offsets = _type_offsets(type_offsets, self.n_entity)
        self.neg_heads = self._candidates("neg_heads", neg_heads)
        self.neg_tails = self._candidates("neg_tails", neg_tails)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{part!r}: {len(triples):,}" for part, triples in self.triples.items())
        return f"<KGDataset: {self.n_entity:,} entities, {self.n_relation_type:,} relations, triples {{{sizes}}}>"

    def _n_triple(self, name: str, part: str) -> int:
        return len(self.triples[checks.choice(f"a split of {name}", part, self.triples)])

    def _input_rows(self, given: Mapping[str, ArrayLike] | None) -> dict[str, NDArray[np.int64]] | None:
        if given is None:
            return None
        checked = {}
        for part, values in _named("original_triple_ids", given).items():
            name, rows = f"original_triple_ids[{part!r}]", np.asarray(values)
            n_triple = self._n_triple("original_triple_ids", part)
            if rows.shape != (n_triple,):
                raise ValueError(f"{name} must have shape [{n_triple}], a row for each triple, not {list(rows.shape)}")
            if rows.size and rows.dtype.kind not in "iu":
                raise TypeError(f"{name} must hold integers, not {rows.dtype}")
            if rows.size and rows.min() < 0:
                raise ValueError(f"{name} holds {rows.min()}, but rows count from 0")
            checked[part] = checks.frozen(np.ascontiguousarray(rows, np.int64))
        return checked

    def _candidates(self, name: str, given: Mapping[str, ArrayLike] | None) -> dict[str, NDArray[np.int32]] | None:
        if given is None:
            return None
        checked = {}
        for part, values in _named(name, given).items():
            n_triple, array = self._n_triple(name, part), np.asarray(values)
            place, rows = f"{name}[{part!r}]", array[None] if array.ndim == 1 else array
            checked[part] = checks.ids(place, rows, ("1 or triple", "candidate"), self.n_entity)
            if len(rows) not in (1, n_triple):
                raise ValueError(f"{place} must have 1 row, or one for each of {n_triple} triples, not {len(rows)}")
            if rows.shape[1] == 0:
                raise ValueError(f"{place} must have at least one candidate")
        return checked


def _named(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict keyed by name, not {type(value).__name__}")
    for key in value:
        checks.instance(f"the key {key!r} of {name}", key, str)
    return value


def _labels(name: str, given: Iterable[str] | None, count_name: str, count: int) -> Labels | None:
    if given is None:
        return None
    labels = Labels(given, name)
    if len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} labels, but {count_name} is {count}")
    return labels


def _type_offsets(given: Mapping[str, int] | None, n_entity: int) -> dict[str, int] | None:
    if given is None:
        return None
    offsets = {
        kind: checks.integer(f"type_offsets[{kind!r}]", first, 0, n_entity)
        for kind, first in _named("type_offsets", given).items()
    }
    firsts = list(offsets.values())
    if firsts[:1] != [0] or firsts != sorted(firsts):
        raise ValueError(f"type_offsets must start at 0 and never descend, not {offsets}")
    return offsets
