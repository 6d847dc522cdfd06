"""From an input that brings its own ids to chunks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.graph.partition import RELATION
from raykg.readers.interface import ROLES, Ids, Input, Skipped
from raykg.store.columns import to_batch
from raykg.store.folder import Folder, Seal
from raykg.store.manifest import label_file, shared_candidates_file
from raykg.store.preparing.chunks import NO_TRIPLES, Graph, in_chunks, read_splits
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work


class _Chunk(NamedTuple):
    parcel: Parcel
    highest_entity: int
    highest_relation: int


def read_numbered(work: Work, source: Input, ids: Ids, skipped: Skipped) -> Graph:
    scratch = work.scratch()
    by_split = read_splits(work, source, skipped, partial(_keep, scratch))
    chunks = [chunk for its_chunks in by_split.values() for chunk in its_chunks]
    graph = Graph(
        ids.n_entity or max(chunk.highest_entity for chunk in chunks) + 1,
        ids.n_relation or max(chunk.highest_relation for chunk in chunks) + 1,
        dict(ids.type_offsets) if ids.type_offsets else None,
        {name: [chunk.parcel for chunk in its_chunks] for name, its_chunks in by_split.items()},
        scratch,
        {},
    )
    for kind, load in (("entity", ids.entity_labels), ("relation", ids.relation_labels)):
        if load is not None:
            name = label_file(kind, 0)
            graph.files[name] = work.run_one(f"Reading {kind} labels", partial(_copy_labels, work.data, name), load)
    for name, parcels in graph.splits.items():
        sides = {"neg_heads": ids.neg_heads, "neg_tails": ids.neg_tails}
        loaders = {column: by_name[name] for column, by_name in sides.items() if name in by_name}
        if loaders:
            add = partial(_add_candidates, work, scratch, name, parcels)
            graph.splits[name], shared = work.run_one(f"Reading candidates of {name}", add, loaders)
            graph.files.update(shared)
    return graph


def _keep(folder: Folder, rows: pa.Table) -> _Chunk:
    triples = np.column_stack([rows[role].to_numpy() for role in ROLES])
    return _Chunk(Parcel.of(folder, {"triples": triples}), int(triples[:, ::2].max()), int(triples[:, RELATION].max()))


def _copy_labels(data: Folder, name: str, load: Callable[[], pa.LargeStringArray]) -> Seal:
    return data.write_sealed(name, to_batch({"label": load()}))


def _add_candidates(
    work: Work,
    folder: Folder,
    split: str,
    parcels: Sequence[Parcel],
    loaders: Mapping[str, Callable[[], NDArray[np.int32]]],
) -> tuple[list[Parcel], dict[str, Seal]]:
    """New chunks that also have each triple's candidates, and the files of those that all the triples share."""
    columns = {"triples": np.concatenate([NO_TRIPLES, *(parcel.columns()["triples"] for parcel in parcels)])}
    n_triple, shared = len(columns["triples"]), {}
    for column, load in loaders.items():
        rows = load()
        if len(rows) == 1:
            name = shared_candidates_file(split, column)
            shared[name] = work.data.write_sealed(name, to_batch({column: rows}))
        elif len(rows) == n_triple:
            columns[column] = rows
        else:
            raise ValueError(f"{split} has {n_triple} triples, but its {column} has {len(rows)} rows")
    tables = in_chunks([to_batch(columns)], work.task_bytes)
    # A chunk without rows still says how many candidates each would have.
    return [Parcel.write(folder, table.to_batches()) for table in tables] or [Parcel.of(folder, columns)], shared
