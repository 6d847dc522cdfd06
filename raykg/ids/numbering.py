"""The steps of giving ids to labels that are the same in memory and in tasks."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.hashing import hash_labels, mix
from raykg.ids.vocabulary import UNTYPED
from raykg.readers.interface import NODE_ROLES, shorten

NO_TYPES = pa.Table.from_batches([], pa.schema(dict.fromkeys(NODE_ROLES, pa.large_string())))
_MANY_ROWS = 1 << 18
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
    labels, names = types.select(NODE_ROLES).columns
    every, places = distinct(pa.chunked_array([entities, *labels.chunks]))
    own, listed = places[: len(entities)], places[len(entities) :]
    rows, is_other = first_types(listed, len(every), names)
    is_entity = np.zeros(len(every), bool)
    is_entity[own] = True
    for row in np.flatnonzero(is_other & is_entity[listed])[:1]:
        given = sorted(pc.unique(names.filter(listed == listed[row])).to_pylist())
        raise ValueError(
            f"the input gives {shorten(labels[row].as_py())} more than one type: {shorten(given)}. "
            "An entity's label must be its own among all types"
        )
    kinds = names.take(pa.array(rows[own], mask=rows[own] < 0)).combine_chunks()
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


def first_types(
    labels: NDArray[np.int32], n_label: int, names: pa.ChunkedArray
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Compares the types that some rows give their `labels`, which are numbers below `n_label`.

    Returns:
        [label]: its first row, or -1 if it has none; and [row]: whether it gives another type than that first row.
    """
    rows, (_, kinds) = first_places(labels, n_label), distinct(names)
    return rows, kinds != (kinds[rows][labels] if len(kinds) else kinds)


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct labels, in no particular order, and each row's position among them."""
    if len(column) >= _MANY_ROWS and column.type == pa.large_string() and not column.null_count:
        from raykg.kernels.distinct import (
            distinct_labels,
        )  # Loading Numba would cost a short column more than it saves.

        return distinct_labels(column)
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return pa.array([], column.type), np.empty(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def hash_of_label(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    """Hashes the column "label", which has text, dates or times and no null, to bring equal ones into one bucket."""
    labels = rows["label"]
    if pa.types.is_temporal(labels.type):
        return mix(np.asarray(labels.view(pa.int64() if labels.type.bit_width == 64 else pa.int32())))
    return hash_labels(labels.cast(pa.string()))
