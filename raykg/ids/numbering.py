"""The steps of giving ids to labels that are the same in memory and in tasks."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.hashing import hash_labels, mix
from raykg.ids.vocabulary import UNTYPED
from raykg.readers.interface import NODE_ROLES, shorten

NO_TYPES = pa.Table.from_batches([], pa.schema(dict.fromkeys(NODE_ROLES, pa.large_string())))
_SOME_ROWS, _MANY_ROWS = 1 << 12, 1 << 18
_FIRST_BYTES = np.array([2**64 - 2 ** (64 - 8 * n) for n in range(9)], np.uint64)  # of a big-endian word


def ranks(order: pa.Array | NDArray[Any]) -> NDArray[np.int32]:
    """Returns each row's place in `order`, a permutation of the rows."""
    places = np.empty(len(order), np.int32)
    places[np.asarray(order)] = np.arange(len(order), dtype=np.int32)
    return places


def sort_order(rows: pa.Table) -> NDArray[np.int64]:
    """Returns the order that sorts the rows by the first column, then by the next."""
    return np.asarray(pc.sort_indices(rows, [(name, "ascending") for name in rows.column_names]), np.int64)


def label_order(labels: pa.Array) -> NDArray[np.int64]:
    """Returns the order that sorts distinct labels, of which none is null."""
    if labels.type != pa.large_string() or not len(labels):
        return np.asarray(pc.sort_indices(labels), np.int64)
    # Numbers sort much faster than text, so the eight bytes after what all the labels share come first.
    data = labels.view(pa.large_binary())
    n_shared = len(os.path.commonprefix(list(pc.min_max(data).as_py().values())))  # noqa: RUF071
    offsets = np.frombuffer(data.buffers()[1], np.int64, len(data) + 1, data.offset * 8)
    text = np.append(np.frombuffer(data.buffers()[2] or b"", np.uint8), np.zeros(8, np.uint8))
    words = np.ndarray(len(text) - 7, ">u8", text, strides=(1,))[offsets[:-1] + n_shared]
    keys = words & _FIRST_BYTES.take(np.diff(offsets) - n_shared, mode="clip")
    order = np.argsort(keys)
    is_tied = np.append(np.diff(keys[order]) == 0, False)
    tied = np.flatnonzero(is_tied | np.roll(is_tied, 1))
    order[tied] = order[tied][np.asarray(pc.sort_indices(labels.take(order[tied])))]
    return order


def types_of(entities: pa.Array, types: pa.Table, may_be_untyped: bool) -> pa.Array:
    """Returns each entity's one type, from a table of `label` and `type` that may list other labels too.

    An entity that the table lacks is an error, or if `may_be_untyped`, gets the type `UNTYPED`.
    """
    listed = distinct(pa.chunked_array([entities, *types["label"].chunks]))[1][len(entities) :]
    (names, kinds), is_entity = distinct(types["type"]), listed < len(entities)
    return types_by_number(entities, names, [(listed[is_entity], kinds[is_entity])], may_be_untyped)


def types_by_number(
    entities: pa.Array,
    names: pa.Array,
    runs: Sequence[tuple[NDArray[np.int32], NDArray[np.int32]]],
    may_be_untyped: bool,
) -> pa.Array:
    """As `types_of`, from `runs` of rows that each have a place in `entities` and one in the types' `names`."""
    found = np.full(len(entities), -1, np.int32)
    for listed, given in runs:
        found[listed] = given
    for listed, given in runs:
        for entity in listed[found.take(listed) != given][:1]:
            its_names = names.take(np.unique(np.concatenate([types[rows == entity] for rows, types in runs])))
            raise ValueError(
                f"the input gives {shorten(entities[entity].as_py())} more than one type: "
                f"{shorten(sorted(its_names.to_pylist()))}. An entity's label must be its own among all types"
            )
    kinds = names.take(pa.array(found, mask=found < 0))
    if may_be_untyped:
        return kinds.fill_null(UNTYPED)
    if n_untyped := kinds.null_count:  # `prepare` looks at only some of the entities at a time.
        example = shorten(entities.filter(kinds.is_null())[0].as_py())
        raise ValueError(f"entity_types has no type for {n_untyped} or more of the entities, such as {example}")
    return kinds


def first_places(numbers: NDArray[np.int32], end: int) -> NDArray[np.int64]:
    """Returns, for each number below `end`, the first place that it has in `numbers`, or -1."""
    places = np.full(end, -1)
    places[numbers[::-1]] = np.arange(len(numbers) - 1, -1, -1)
    return places


class Numbering:
    """Numbers the labels of some runs of rows in the order in which they first appear. None may be null.

    Runs wait until there is enough text to be worth loading Numba for. From then on, only distinct labels are kept.
    """

    def __init__(self) -> None:
        self._waiting: list[pa.ChunkedArray] = []
        self._places: list[NDArray[np.int32]] = []
        self._table: Any = None

    def add(self, run: pa.ChunkedArray) -> int:
        """Returns the number of the run, counted from 0."""
        self._waiting.append(run)
        enough = _SOME_ROWS if "raykg.kernels.distinct" in sys.modules else _MANY_ROWS
        if self._table is None and run.type == pa.large_string() and sum(map(len, self._waiting)) >= enough:
            from raykg.kernels.distinct import LabelTable

            self._table = LabelTable()
        while self._table is not None and self._waiting:
            self._places.append(self._table.add(self._waiting.pop(0)))
        return len(self._places) + len(self._waiting) - 1

    def finish(self) -> tuple[pa.Array, list[NDArray[np.int32]]]:
        """Returns the distinct labels, and for each run, its rows' places among them. There must be a run."""
        if self._table is not None:
            return self._table.labels(), self._places
        kind = self._waiting[0].type
        every = pa.chunked_array([chunk for run in self._waiting for chunk in run.chunks], kind)
        chunks = every.dictionary_encode().chunks
        places = np.concatenate([np.empty(0, np.int32), *(chunk.indices.to_numpy() for chunk in chunks)])
        return chunks[-1].dictionary if chunks else pa.array([], kind), cut_like(places, self._waiting)


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct labels in the order in which they first appear, and each row's place among them."""
    numbering = Numbering()
    numbering.add(column)
    labels, (places,) = numbering.finish()
    return labels, places


def cut_like(values: NDArray[Any], runs: Sequence[Any]) -> list[NDArray[Any]]:
    """Cuts an array into parts with the lengths of `runs`."""
    return np.split(values, np.cumsum([len(run) for run in runs])[:-1])


def hash_of_label(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    """Hashes the column "label", which has text, dates or times and no null, to bring equal ones into one bucket."""
    labels = rows["label"]
    if pa.types.is_temporal(labels.type):
        return mix(np.asarray(labels.view(pa.int64() if labels.type.bit_width == 64 else pa.int32())))
    return hash_labels(labels)
