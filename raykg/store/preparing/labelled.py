"""From an input of labels to chunks of ids."""

from __future__ import annotations

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raykg.readers.interface import NODE_ROLES, Input, Skipped
from raykg.store.folder import Folder
from raykg.store.preparing import vocabulary
from raykg.store.preparing.chunks import Graph, read_pieces, read_splits
from raykg.store.preparing.exchange import Answers, Question
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work


class _Chunk(NamedTuple):
    entities: Question
    """The heads, then the tails."""
    relations: Question
    types: list[Parcel]


def read_labelled(work: Work, source: Input, skipped: Skipped) -> Graph:
    folder = work.scratch()
    n_slices = work.n_slices(sum(piece.n_bytes for pieces in source.splits.values() for piece in pieces))
    by_split = read_splits(work, source, skipped, partial(_ask, folder, n_slices, source.type_columns))
    chunks = [chunk for its_chunks in by_split.values() for chunk in its_chunks]
    types = [parcel for chunk in chunks for parcel in chunk.types] if source.type_columns else None
    if source.node_table is not None:
        declare = partial(vocabulary.declare_types, folder, n_slices)
        types = read_pieces(work, "Reading types", source.node_table, skipped, declare)

    entities = vocabulary.number(work, "entity", folder, [chunk.entities for chunk in chunks], types)
    relations = vocabulary.number(work, "relation", folder, [chunk.relations for chunk in chunks])
    scratch = work.scratch()
    encoded = iter(work.run("Encoding", partial(_encode, scratch, entities.ids, relations.ids), range(len(chunks))))
    folder.remove()
    splits = {name: list(itertools.islice(encoded, len(its_chunks))) for name, its_chunks in by_split.items()}
    files = {**entities.files, **relations.files}
    return Graph(entities.size, relations.size, entities.type_offsets, splits, scratch, files)


def _ask(folder: Folder, n_slices: int, has_types: bool, rows: pa.Table) -> _Chunk:
    entities = pa.concat_arrays(rows["head"].chunks + rows["tail"].chunks)
    relations = rows["relation"].combine_chunks().dictionary_encode()  # there are few, so this saves slicing them all
    types = []
    if has_types:
        kinds = pa.concat_arrays(rows["head_type"].chunks + rows["tail_type"].chunks)
        types.append(vocabulary.declare_types(folder, n_slices, pa.table([entities, kinds], names=NODE_ROLES)))
    return _Chunk(
        vocabulary.ask(folder, entities, n_slices),
        vocabulary.ask(folder, relations.dictionary, n_slices, relations.indices.to_numpy()),
        types,
    )


def _encode(folder: Folder, entities: Answers, relations: Answers, chunk: int) -> Parcel:
    heads, tails = entities.collect(chunk).reshape(2, -1)
    return Parcel.of(folder, {"triples": np.column_stack([heads, relations.collect(chunk), tails])})
