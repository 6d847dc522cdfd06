"""From an input of labels to chunks of ids."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raykg.folders import Folder
from raykg.ids.columns import ColumnOptions
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, Vocabulary, constant
from raykg.readers.interface import NODE_ROLES, Input, Skipped
from raykg.store.preparing import numbering
from raykg.store.preparing.chunks import ChunkedGraph, read_pieces, read_splits, regrouped
from raykg.store.preparing.exchange import Question, Replies
from raykg.store.preparing.extra import ExtraColumns, RawColumns, set_aside, settle_columns
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


class _Chunk(NamedTuple):
    entities: Question
    """The heads, then the tails."""
    relations: Question
    types: list[Parcel]
    columns: RawColumns


def read_labelled(
    work: Workspace, folder: Folder, source: Input, skipped: Skipped, options: ColumnOptions, old: Vocabulary | None
) -> ChunkedGraph:
    """Reads and numbers an input as `assemble` does in memory. Its labels stay in `folder`."""
    n_slices = work.n_slices(sum(piece.n_bytes for pieces in source.splits.values() for piece in pieces))
    by_split = read_splits(
        work, source, skipped, partial(_ask, folder, n_slices, source.type_columns, source.extra, options)
    )
    chunks = [chunk for its_chunks in by_split.values() for chunk in its_chunks]
    types = [parcel for chunk in chunks for parcel in chunk.types] if source.type_columns else None
    if source.node_table is not None:
        declare = partial(numbering.declare_types, folder, n_slices)
        types = read_pieces(work, "Reading types", source.node_table, skipped, declare)

    columns = settle_columns(work, folder, source, [chunk.columns for chunk in chunks], options, old)
    entities = numbering.number(work, ENTITIES, folder, [chunk.entities for chunk in chunks], types, old is not None)
    relations = numbering.number(work, RELATIONS, folder, [chunk.relations for chunk in chunks])
    scratch = work.scratch()
    encoded = work.run("Encoding", partial(_encode, scratch, entities.ids, relations.ids, columns), range(len(chunks)))
    spaces = {ENTITIES: entities.space, RELATIONS: relations.space, **columns.spaces}
    vocabulary = Vocabulary(spaces, constant(EntityTypes.of_ranges(entities.type_offsets)))
    return ChunkedGraph(vocabulary, columns.dtypes, regrouped(encoded, by_split), scratch)


def _ask(
    folder: Folder, n_slices: int, has_types: bool, extra: tuple[str, ...], options: ColumnOptions, rows: pa.Table
) -> _Chunk:
    entities = pa.concat_arrays(rows["head"].chunks + rows["tail"].chunks)
    relations = rows["relation"].combine_chunks().dictionary_encode()  # there are few, so this saves slicing them all
    types = []
    if has_types:
        kinds = pa.concat_arrays(rows["head_type"].chunks + rows["tail_type"].chunks)
        types.append(numbering.declare_types(folder, n_slices, pa.table([entities, kinds], names=NODE_ROLES)))
    return _Chunk(
        numbering.ask(folder, entities, n_slices),
        numbering.ask(folder, relations.dictionary, n_slices, relations.indices.to_numpy()),
        types,
        set_aside(folder, extra, options, rows),
    )


def _encode(folder: Folder, entities: Replies, relations: Replies, columns: ExtraColumns, chunk: int) -> Parcel:
    heads, tails = entities.collect(chunk).reshape(2, -1)
    triples = np.column_stack([heads, relations.collect(chunk), tails])
    return Parcel.of(folder, {"triples": triples, **columns.collect(chunk)})
