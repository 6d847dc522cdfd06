"""The stages that list a batch's distinct entities, and give each of those its features."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.stage import AtMost, Field, Length, Stage
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array, kernel
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.user_stages import Lookup
from raykg.store.store import Store

_MOST_DIGIT_BITS = 11  # so that the places being written to stay in the first-level cache


@dataclass(frozen=True)
class Distinct(Stage):
    """Writes `n_id`, the batch's distinct entities in ascending order, and each entity field's places in it."""

    reads: tuple[str, ...]

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return {"node": AtMost(min(layout.most_entities, layout.n_entity))}

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        indices = {f"{name}_index": field for name, field in layout.entity_fields.items()}
        return {"n_id": Field(("node",), layout.id_dtype), **indices}

    def fill(self, work: PlainWork) -> None:
        ids = work.entities()
        bits = max((work.layout.n_entity - 1).bit_length(), 1)
        n_digits = -(-bits // _MOST_DIGIT_BITS)
        distinct, counts = np.empty_like(ids), np.empty(len(ids), np.int64)
        _number_distinct(ids, n_digits, -(-bits // n_digits), distinct, counts)
        work.put("n_id", [each[:count] for each, count in zip(distinct, counts)])
        work.put_entity_indices(ids)


@kernel
def _number_distinct(ids: Array, n_digits: int, digit_bits: int, distinct: Array, counts: Array) -> None:
    """For each batch, writes its distinct `ids` and their count, and replaces each id with its place among them.

    It is a radix sort of (id, position) pairs, so its time follows the number of ids and not their range.
    """
    pairs, spare = np.empty(ids.shape[1], np.int64), np.empty(ids.shape[1], np.int64)
    starts, mask = np.empty(1 << digit_bits, np.int64), (1 << digit_bits) - 1
    for batch in range(len(ids)):
        for i in range(len(pairs)):
            pairs[i] = np.int64(ids[batch, i]) << 32 | i
        for shift in range(32, 32 + n_digits * digit_bits, digit_bits):
            starts[:] = 0
            for pair in pairs:
                starts[np.uint64(pair >> shift & mask)] += 1
            total = 0
            for digit in range(len(starts)):
                starts[digit], total = total, total + starts[digit]
            for pair in pairs:
                bucket = np.uint64(pair >> shift & mask)
                spare[np.uint64(starts[bucket])] = pair
                starts[bucket] += 1
            pairs, spare = spare, pairs
        place, previous = np.int64(-1), np.int64(-1)
        for pair in pairs:
            place, previous = place + (pair >> 32 != previous), pair >> 32
            distinct[batch, np.uint64(place)], ids[batch, np.uint64(pair & 0xFFFFFFFF)] = previous, place
        counts[batch] = place + 1


@dataclass(frozen=True, eq=False)
class FeatureLookup(Stage):
    """Looks up one of the graph's features by `n_id`. Each actor maps a store's for itself, so none is copied whole."""

    name: str
    source: Store | Array
    reads = ("n_id",)

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return self.open(layout, None).fields(layout)

    def open(self, layout: PlainLayout, partition: Any) -> Lookup:
        values = self.source.features[self.name] if isinstance(self.source, Store) else self.source
        return Lookup(self.name, values, by="n_id")


def feature_stages(graph: WholeGraph, names: Any) -> list[Stage]:
    """The stages for a loader's `features` argument."""
    if not isinstance(names, (list, tuple)):
        raise TypeError(f"features must be a list of the names of the graph's features, such as ['x'], not {names!r}")
    if names and not graph.features:
        raise ValueError(f"the graph has no features, so none called {names[0]!r}; give them to read(features=...)")
    names = [checks.choice("a name in features", name, graph.features) for name in names]
    return [
        FeatureLookup(name, graph if isinstance(graph, Store) else np.asarray(graph.features[name]))
        for name in dict.fromkeys(names)
    ]
