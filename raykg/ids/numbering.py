"""Gives ids to the labels of triples that are in memory."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.labels import Labels
from raykg.ids.vocabulary import UNTYPED
from raykg.readers.interface import NODE_ROLES, shorten


class Encoded(NamedTuple):
    """Labelled triples as global ids: for each split, int32 [triple, 3]."""

    triples: dict[str, NDArray[np.int32]]
    entities: Labels
    relations: Labels
    type_offsets: dict[str, int] | None


def encode(splits: Mapping[str, pa.Table], types: pa.Table | None = None, may_be_untyped: bool = False) -> Encoded:
    """Numbers the labels of all splits in the order of their UTF-8 bytes, so that ids depend on nothing else.

    Each split has the text columns `head`, `relation` and `tail`, with no null or empty label. With `types`, which
    has the text columns `label` and `type`, entities are ordered by type first. See `types_of` for `may_be_untyped`.
    """
    if not any(map(len, splits.values())):
        raise ValueError("there are no triples in any split")
    table = pa.concat_tables(splits.values())
    entities, entity_codes = many_distinct(pa.chunked_array(table["head"].chunks + table["tail"].chunks))
    relations, relation_codes = distinct(table["relation"])
    kinds = None if types is None else types_of(entities, types, may_be_untyped)
    entity_order, type_offsets = (pc.sort_indices(entities), None) if kinds is None else _by_type(entities, kinds)
    relation_order = pc.sort_indices(relations)

    triples = np.empty((len(table), 3), np.int32)
    triples[:, 0], triples[:, 2] = ranks(entity_order)[entity_codes].reshape(2, -1)
    triples[:, 1] = ranks(relation_order)[relation_codes]
    ends = np.cumsum([len(split) for split in splits.values()])
    return Encoded(
        dict(zip(splits, np.split(triples, ends[:-1]))),
        Labels(entities.take(entity_order)),
        Labels(relations.take(relation_order)),
        type_offsets,
    )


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


def _by_type(entities: pa.Array, kinds: pa.Array) -> tuple[NDArray[np.int64], dict[str, int]]:
    """Returns the order of the entities by type and then by label, and where each type starts in it."""
    order = sort_order(pa.table({"type": kinds, "label": entities}))
    runs = pc.value_counts(kinds.take(order))
    counts = runs.field("counts").to_numpy()
    return order, dict(zip(runs.field("values").to_pylist(), (np.cumsum(counts) - counts).tolist()))


_N_BUCKET = 32
_RUN_LENGTH = 1 << 18


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct labels, in no particular order, and each row's position among them."""
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return pa.array([], column.type), np.empty(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def many_distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """As `distinct`, for large_string labels that are neither null nor empty, and too many for the cache.

    One hash table for a million labels misses the cache on every row. Dealing the rows into buckets first gives small
    tables, which threads can also fill side by side.
    """
    runs = [chunk[at : at + _RUN_LENGTH] for chunk in column.chunks for at in range(0, len(chunk), _RUN_LENGTH)]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        dealt = list(pool.map(_deal, runs, np.cumsum([0, *map(len, runs)])))
        buckets = list(pool.map(partial(_distinct_in_bucket, dealt), range(_N_BUCKET)))
    positions, n_before = np.empty(len(column), np.int32), 0
    for bucket, (labels, in_bucket) in enumerate(buckets):
        positions[np.concatenate([run.rows[run.of(bucket)] for run in dealt])] = in_bucket + n_before
        n_before += len(labels)
    return pa.concat_arrays([labels for labels, _ in buckets]), positions


class _Dealt(NamedTuple):
    """A run of labels in order of bucket, with the row that each came from."""

    labels: pa.Array
    rows: NDArray[np.int64]
    bucket_starts: NDArray[np.int64]

    def of(self, bucket: int) -> slice:
        return slice(self.bucket_starts[bucket], self.bucket_starts[bucket + 1])


def _deal(run: pa.Array, first_row: int) -> _Dealt:
    _, offset_buffer, text_buffer = run.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(run) + 1, run.offset * 8)
    text, first, last = np.frombuffer(text_buffer, np.uint8), offsets[:-1], offsets[1:] - 1
    # Any function of a label's own bytes is right. Labels tend to differ at the end, or failing that, in the middle.
    buckets = (text[last] + 5 * text[np.maximum(last - 1, first)] + 11 * text[(first + last) >> 1]) % _N_BUCKET
    order = np.argsort(buckets, kind="stable")
    return _Dealt(run.take(order), order + first_row, np.searchsorted(buckets[order], np.arange(_N_BUCKET + 1)))


def _distinct_in_bucket(dealt: list[_Dealt], bucket: int) -> tuple[pa.Array, NDArray[np.int32]]:
    return distinct(pa.chunked_array([run.labels[run.of(bucket)] for run in dealt]))
