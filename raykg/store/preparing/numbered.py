"""From an input that brings its own ids to chunks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.graph.partition import RELATION
from raykg.ids.arguments import checked_candidates
from raykg.ids.arrays import Columns, to_batch
from raykg.ids.columns import ColumnOptions
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, IdSpace, Vocabulary, constant
from raykg.readers.interface import ROLES, Ids, Input, Skipped
from raykg.store.manifest import shared_candidates_file
from raykg.store.preparing.chunks import ChunkedGraph, in_chunks, read_splits, regrouped
from raykg.store.preparing.extra import ExtraColumns, RawColumns, set_aside, settle_columns
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


class _Chunk(NamedTuple):
    parcel: Parcel
    highest_entity: int
    highest_relation: int
    columns: RawColumns


def read_numbered(
    work: Workspace, folder: Folder, source: Input, skipped: Skipped, options: ColumnOptions, old: Vocabulary | None
) -> ChunkedGraph:
    """Reads an input that has `ids`, as `assemble` does in memory. What is no chunk stays in `folder`."""
    ids, scratch = source.ids or Ids(), work.scratch()
    by_split = read_splits(work, source, skipped, partial(_keep, scratch, folder, source.extra, options))
    chunks = [chunk for its_chunks in by_split.values() for chunk in its_chunks]
    parcels = [chunk.parcel for chunk in chunks]
    columns = settle_columns(work, folder, source, [chunk.columns for chunk in chunks], options, old)
    if source.extra:
        parcels = work.run("Encoding", partial(_add_columns, scratch, columns), list(enumerate(parcels)))
    spaces = {
        ENTITIES: _space(ids.n_entity or max(chunk.highest_entity for chunk in chunks) + 1, ids.entity_labels),
        RELATIONS: _space(ids.n_relation or max(chunk.highest_relation for chunk in chunks) + 1, ids.relation_labels),
        **columns.spaces,
    }
    vocabulary = Vocabulary(spaces, constant(EntityTypes.of_ranges(ids.type_offsets)))
    graph = ChunkedGraph(vocabulary, columns.dtypes, regrouped(parcels, by_split), scratch)
    for name, its_parcels in graph.splits.items():
        sides = {"neg_heads": ids.neg_heads, "neg_tails": ids.neg_tails}
        loaders = {column: by_name[name] for column, by_name in sides.items() if name in by_name}
        if loaders:
            add = partial(_add_candidates, work, scratch, folder, name, its_parcels, graph.no_rows, graph.counts[0])
            graph.splits[name], shared = work.run_one(f"Reading candidates of {name}", add, loaders)
            graph.shared_candidates.update(shared)
    return graph


def _space(size: int, load_labels: Callable[[], pa.Array] | None) -> IdSpace:
    return IdSpace(size, [load_labels] if load_labels else [])


def _keep(scratch: Folder, folder: Folder, extra: Sequence[str], options: ColumnOptions, rows: pa.Table) -> _Chunk:
    triples = np.column_stack([rows[role].to_numpy() for role in ROLES])
    highest = int(triples[:, ::2].max()), int(triples[:, RELATION].max())
    return _Chunk(Parcel.of(scratch, {"triples": triples}), *highest, set_aside(folder, extra, options, rows))


def _add_columns(scratch: Folder, columns: ExtraColumns, numbered: tuple[int, Parcel]) -> Parcel:
    place, chunk = numbered
    return Parcel.of(scratch, {**chunk.columns(), **columns.collect(place)})


def _add_candidates(
    work: Workspace,
    scratch: Folder,
    folder: Folder,
    split: str,
    parcels: Sequence[Parcel],
    no_rows: Columns,
    n_entity: int,
    loaders: Mapping[str, Callable[[], NDArray[np.int32]]],
) -> tuple[list[Parcel], dict[str, Parcel]]:
    """Returns new chunks that also have each triple's candidates, and the candidates that all the triples share."""
    chunks = [no_rows, *(parcel.columns() for parcel in parcels)]
    columns, shared = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in no_rows}, {}
    for column, load in loaders.items():
        rows = checked_candidates(f"{column}[{split!r}]", load(), len(columns["triples"]), "triples", n_entity)
        if len(rows) == 1:
            shared[shared_candidates_file(split, column)] = Parcel.of(folder, {column: rows})
        else:
            columns[column] = rows
    tables = in_chunks([to_batch(columns)], work.task_bytes)
    # A chunk without rows still says how many candidates each would have.
    return [Parcel.write(scratch, table.to_batches()) for table in tables] or [Parcel.of(scratch, columns)], shared
