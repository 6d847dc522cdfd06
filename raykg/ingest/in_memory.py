"""The driver of `KGDataset.read`. It keeps chunks in this process, has one bucket, and writes no file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.numbering import NO_TYPES, Numbering, cut_like, distinct, label_order, ranks, types_by_number, types_of
from raykg.ids.vocabulary import ENTITIES, IdSpace, constant
from raykg.ingest.chunks import Chunk, Driver, Kept, Numbered, R, RowValues, T

_TYPES = "type"


class MemoryDriver(Driver):
    """Runs one task at a time."""

    keeps_original_ids = True
    task_bytes = 32 << 20

    def __init__(self) -> None:
        self._numberings: defaultdict[str, Numbering] = defaultdict(Numbering)

    def run(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list(map(function, items))

    def keep(self, values: NDArray[Any] | pa.Array | pa.ChunkedArray) -> Kept:
        return constant(values)

    def keep_chunk(self, rows: Columns) -> Chunk:
        return Chunk.of(rows)

    def keep_rows(self, rows: Columns) -> list[Chunk]:
        # Candidates are large and never split, so they are spared the copy of being joined again.
        return [Chunk.of(rows)] if rows.keys() & CANDIDATE_COLUMNS else super().keep_rows(rows)

    def to_buckets(self, rows: pa.Table, hash_of: Any, n_bytes: int) -> pa.Table:
        return rows

    def per_bucket(self, title: str, dealt: Sequence[Any], function: Callable[[pa.Table], NDArray[Any]]) -> RowValues:
        return cut_like(function(pa.concat_tables(dealt)), dealt).__getitem__

    def labels_to_buckets(self, kind: str, labels: pa.ChunkedArray, n_bytes: int) -> int:
        """Labels are numbered as they come, so that the text of all the rows is never held."""
        return self._numberings[kind].add(labels)

    def typed_to_buckets(self, labels: pa.ChunkedArray, types: pa.ChunkedArray, n_bytes: int) -> tuple[int, int]:
        return self._numberings[ENTITIES].add(labels), self._numberings[_TYPES].add(types)

    def number(
        self, kind: str, dealt: Sequence[Any], types: Sequence[Any] | None = None, may_be_untyped: bool = False
    ) -> Numbered:
        labels, places = self._numberings.pop(kind).finish()
        if types is None:
            order, type_offsets = label_order(labels), None
        elif _TYPES in self._numberings:
            names, kinds = self._numberings.pop(_TYPES).finish()
            runs = [(places[own], kinds[its_types]) for own, its_types in zip(dealt, types)]
            order, type_offsets = _by_type(labels, types_by_number(labels, names, runs, may_be_untyped))
        else:
            nodes = pa.concat_tables(types or [NO_TYPES])
            order, type_offsets = _by_type(labels, types_of(labels, nodes, may_be_untyped))
        ids, space = ranks(order), IdSpace(len(labels), [constant(labels.take(order))])
        return Numbered(space, type_offsets, lambda place: ids.take(places[dealt[place]]))


def _by_type(entities: pa.Array, kinds: pa.Array) -> tuple[NDArray[np.int64], dict[str, int]]:
    """Returns the order of the entities by type and then by label, and where each type starts in it."""
    (names, codes), order = distinct(pa.chunked_array([kinds])), label_order(entities)
    order = order[np.argsort(ranks(label_order(names))[codes[order]], kind="stable")]
    runs = pc.value_counts(kinds.take(order))
    counts = runs.field("counts").to_numpy()
    return order, dict(zip(runs.field("values").to_pylist(), (np.cumsum(counts) - counts).tolist()))
