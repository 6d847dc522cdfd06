"""Gives a graph the ids of an earlier one, by the rules in `raykg.ingest.growth`.

An exchange matches the labels, so no process holds them all. One task then holds a few integers for each id.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids.arrays import to_batch
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import ENTITIES, EntityTypes, IdSpace, Vocabulary
from raykg.ingest import growth
from raykg.store.preparing.chunks import ChunkedGraph, regrouped
from raykg.store.preparing.exchange import Question, Replies, answer
from raykg.store.preparing.numbering import cut_by_hash
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


def keep_ids(work: Workspace, folder: Folder, graph: ChunkedGraph, old: Vocabulary, unknown: str) -> None:
    """Changes `graph` to the ids of `old`. Its new vocabulary needs the files in `folder`."""
    own = graph.vocabulary
    kinds = growth.shared_kinds(old, own, list(graph.extra))
    matches = {kind: _match(work, folder, kind, old.spaces[kind], own.spaces[kind]) for kind in kinds}
    graph.vocabulary, tables = work.run_one("Joining vocabularies", partial(_join, folder, old, own, unknown), matches)

    chunks, scratch = [chunk for its_chunks in graph.splits.values() for chunk in its_chunks], work.scratch()
    groups = work.grouped(chunks, lambda chunk: chunk.n_bytes)
    renumbered = work.run("Renumbering", partial(_renumber, scratch, tables), groups)
    graph.replace_chunks(regrouped((chunk for group in renumbered for chunk in group), graph.splits), scratch)
    shared = graph.shared_candidates
    rows = work.run("Renumbering candidates", partial(_renumber_shared, folder, tables[ENTITIES]), [*shared.values()])
    graph.shared_candidates = dict(zip(shared, rows))


def _match(work: Workspace, folder: Folder, kind: str, old: IdSpace, own: IdSpace) -> growth.Matches:
    """Both vocabularies ask for their labels, the old one first, and each label is answered with its first asker."""
    if not own.parts:
        return []
    title = f"Matching {kind!r} labels"
    lengths, sizes = zip(*work.run(f"{title} (1/4)", _measure, [*old.parts, *own.parts]))
    firsts = [*np.cumsum([0, *lengths])[: len(old.parts)].tolist(), *[None] * len(own.parts)]
    parts = list(zip([*old.parts, *own.parts], firsts))
    questions = work.run(f"{title} (2/4)", partial(_ask, folder, work.n_slices(sum(sizes))), parts)
    answers = answer(work, f"{title} (3/4)", folder, questions, _first_ids)
    found = work.run(f"{title} (4/4)", partial(_collect, folder, answers), range(len(old.parts), len(parts)))
    return [partial(_load_ids, parcel) for parcel in found]


def _measure(load: Callable[[], pa.Array]) -> tuple[int, int]:
    labels = load()
    return len(labels), labels.nbytes


def _ask(folder: Folder, n_slices: int, part: tuple[Callable[[], pa.Array], int | None]) -> Question:
    """`part` loads some labels, and has the first one's id if they are old."""
    load, first = part
    labels = load()
    ids = np.full(len(labels), MISSING) if first is None else np.arange(first, first + len(labels))
    return Question.write(folder, *cut_by_hash(to_batch({"label": labels, "id": ids.astype(np.int32)}), n_slices))


def _first_ids(rows: pa.Table) -> NDArray[np.int32]:
    return np.asarray(rows["id"].take(pc.index_in(rows["label"], rows["label"])), np.int32)


def _collect(folder: Folder, answers: Replies, part: int) -> Parcel:
    return Parcel.of(folder, {"id": answers.collect(part)})


def _load_ids(parcel: Parcel) -> NDArray[Any]:
    return parcel.columns()["id"]


def _join(
    folder: Folder, old: Vocabulary, own: Vocabulary, unknown: str, matches: Mapping[str, growth.Matches]
) -> tuple[Vocabulary, dict[str, Parcel]]:
    """Does what `growth.grown` does, but leaves the large arrays in files."""
    vocabulary, tables = growth.grown(old, own, matches, unknown)
    types = vocabulary.load_types()
    if types is not None and types.scattered is not None:
        load = partial(_load_types, types.names, Parcel.of(folder, {"id": types.scattered}))
        vocabulary = replace(vocabulary, load_types=load)
    return vocabulary, {kind: Parcel.of(folder, {"id": ids}) for kind, ids in tables.items()}


def _load_types(names: list[str], types: Parcel) -> EntityTypes:
    return EntityTypes(names, None, _load_ids(types))


def _renumber(scratch: Folder, tables: Mapping[str, Parcel], chunks: Sequence[Parcel]) -> list[Parcel]:
    ids = {kind: _load_ids(parcel) for kind, parcel in tables.items()}
    return [Parcel.of(scratch, growth.renumbered(chunk.columns(), ids)) for chunk in chunks]


def _renumber_shared(folder: Folder, entities: Parcel, shared: Parcel) -> Parcel:
    ((column, row),) = shared.columns().items()
    return Parcel.of(folder, {column: growth.renumbered_candidates(row, _load_ids(entities))})
