"""Numbers a graph's dates by instant, by the rules in `raykg.ingest.date_columns`.

One task reads each column's distinct values, a part at a time, and holds a few integers for each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from raykg.folders import Folder
from raykg.ids.columns import ColumnOptions
from raykg.ids.vocabulary import IdSpace, Vocabulary
from raykg.ingest.date_columns import by_instant, dated_columns, with_spaces
from raykg.readers.interface import extra_column
from raykg.store.preparing.chunks import ChunkedGraph, regrouped
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


def read_dates(
    work: Workspace,
    folder: Folder,
    source: str | None,
    graph: ChunkedGraph,
    old: Vocabulary | None,
    options: ColumnOptions,
) -> Vocabulary | None:
    """Changes `graph` as `Contents.with_dates` would, and returns `old` likewise. Both need the files in `folder`."""
    names = [name for name in graph.extra if extra_column(name) in graph.vocabulary.spaces]
    if not names:
        return old
    read = partial(_read, folder, source, graph.vocabulary, old, options)
    graph.vocabulary, old, tables = work.run_one("Reading dates", read, names)
    if tables:
        chunks, scratch = [chunk for its_chunks in graph.splits.values() for chunk in its_chunks], work.scratch()
        groups = work.grouped(chunks, lambda chunk: chunk.n_bytes)
        renumbered = work.run("Numbering dates", partial(_renumber, scratch, tables), groups)
        graph.replace_chunks(regrouped((chunk for group in renumbered for chunk in group), graph.splits), scratch)
    return old


def _read(
    folder: Folder,
    source: str | None,
    own: Vocabulary,
    old: Vocabulary | None,
    options: ColumnOptions,
    names: Sequence[str],
) -> tuple[Vocabulary, Vocabulary | None, dict[str, Parcel]]:
    """Leaves the large arrays in files, and has no table for a column whose spellings were in order of time."""
    columns, tables = dated_columns(source, names, own, old, options), {}
    for column, dated in columns.items():
        columns[column] = dated._replace(
            own=_in_files(folder, dated.own), old=dated.old and _in_files(folder, dated.old)
        )
        if not np.array_equal(dated.table, np.arange(len(dated.table))):
            tables[column] = Parcel.of(folder, {"id": dated.table})
    return (*with_spaces(own, old, columns), tables)


def _in_files(folder: Folder, space: IdSpace) -> IdSpace:
    return IdSpace(space.size, [partial(Parcel.of(folder, {"label": load()}).column, "label") for load in space.parts])


def _renumber(scratch: Folder, tables: Mapping[str, Parcel], chunks: Sequence[Parcel]) -> list[Parcel]:
    ids = {column: parcel.columns()["id"] for column, parcel in tables.items()}
    return [Parcel.of(scratch, by_instant(chunk.columns(), ids)) for chunk in chunks]
