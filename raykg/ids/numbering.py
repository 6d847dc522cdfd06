"""The steps of giving ids to labels that are the same in memory and in tasks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.hashing import hash_values
from raykg.ids.vocabulary import UNTYPED
from raykg.readers.interface import NODE_ROLES, shorten

_MANY_ROWS = 1 << 18


def ranks(order: pa.Array | NDArray[Any]) -> NDArray[np.int32]:
    """Returns each row's place in `order`, a permutation of the rows."""
    places = np.empty(len(order), np.int32)
    places[np.asarray(order)] = np.arange(len(order), dtype=np.int32)
    return places


def sort_order(rows: pa.Table) -> NDArray[np.int64]:
    """Returns the order that sorts the rows by the first column, then by the next."""
    return np.asarray(pc.sort_indices(rows, [(name, "ascending") for name in rows.column_names]), np.int64)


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


def first_types(
    labels: NDArray[np.int32], n_label: int, names: pa.ChunkedArray
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Compares the types that some rows give their `labels`, which are numbers below `n_label`.

    Returns:
        [label]: its first row, or -1 if it has none; and [row]: whether it gives another type than that first row.
    """
    rows, (_, kinds) = np.full(n_label, -1), distinct(names)
    rows[labels[::-1]] = np.arange(len(labels))[::-1]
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
    """Hashes the column "label", to bring equal labels into one bucket."""
    return hash_values(rows["label"])
