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
    labels, names = types.filter(pc.is_in(types["label"], entities)).select(NODE_ROLES).columns
    clashes = labels.filter(pc.not_equal(names, names.take(pc.index_in(labels, labels))))
    if len(clashes):
        given = sorted(pc.unique(names.filter(pc.equal(labels, clashes[0]))).to_pylist())
        raise ValueError(
            f"the input gives {shorten(clashes[0].as_py())} more than one type: {shorten(given)}. "
            "An entity's label must be its own among all types"
        )
    kinds = names.take(pc.index_in(entities, labels)).combine_chunks()
    if may_be_untyped:
        return kinds.fill_null(UNTYPED)
    if n_untyped := kinds.null_count:  # `prepare` looks at only some of the entities at a time.
        example = shorten(entities.filter(kinds.is_null())[0].as_py())
        raise ValueError(f"entity_types has no type for {n_untyped} or more of the entities, such as {example}")
    return kinds


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct labels, in no particular order, and each row's position among them."""
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return pa.array([], column.type), np.empty(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def hash_of_label(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    """Hashes the column "label", to bring equal labels into one bucket."""
    return hash_values(rows["label"])
