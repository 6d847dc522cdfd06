"""Gives ids to the triples that are known to be false. They add no entity or relation, so this comes last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import ENTITIES, RELATIONS, IdSpace, Vocabulary
from raykg.ingest.audit import are_first
from raykg.ingest.chunks import ChunkedGraph, Driver, Kept
from raykg.ingest.growth import match_labels, with_labels
from raykg.ingest.reading import read_pieces
from raykg.readers.interface import ROLES, Piece, Skipped

Triples = NDArray[np.int32]

_KINDS = (ENTITIES, RELATIONS)


class _Labelled(NamedTuple):
    """A run of triples as two arrays: of labels when they are read, and of ids once those are matched."""

    entities: Kept
    """The heads, and then the tails."""
    relations: Kept

    def __call__(self) -> Triples:
        heads, tails = self.entities().reshape(2, -1)
        return np.column_stack([heads, self.relations(), tails])


def add_false_triples(
    driver: Driver,
    graph: ChunkedGraph,
    pieces: Mapping[str, Sequence[Piece]],
    own: Vocabulary | None,
    is_renumbered: bool,
) -> ChunkedGraph:
    """Adds the false triples in `pieces` to any that a graph has, and leaves out those with an unknown label.

    Args:
        driver: Runs the tasks.
        graph: A graph whose ids are final, except that the false triples it has are still in the input's.
        pieces: By split, triples of labels, or of the input's ids.
        own: The input's ids as they were read, or None if it brought none.
        is_renumbered: Whether the graph has taken the ids of a vocabulary.
    """
    if not pieces and not (graph.false_triples and is_renumbered):
        return graph
    skipped = replace(graph.skipped, rows=graph.skipped.rows.copy())
    runs: dict[str, list[Any]] = {split: [load] for split, load in graph.false_triples.items()}
    for split, its_pieces in pieces.items():
        left_out, keep = Skipped(), partial(_keep, driver, split, own is not None)
        runs.setdefault(split, []).extend(read_pieces(driver, f"Reading false {split}", its_pieces, left_out, keep))
        # A file that has true triples too has had its bad rows counted.
        skipped.rows.update({name: n for name, n in left_out.rows.items() if name not in skipped.rows})

    labelled = [run for its_runs in runs.values() for run in its_runs if isinstance(run, _Labelled)]
    matches, lasting = [], []
    for at, kind in enumerate(_KINDS):
        space = graph.vocabulary.spaces[kind]
        # Where the input has only ids, text spells those, whatever labels a vocabulary has for them.
        known = with_labels(IdSpace(space.size) if own and not own.spaces[kind].parts else space)
        matches.append(match_labels(driver, kind, known, IdSpace(0, [run[at] for run in labelled])))
        lasting.append(match_labels(driver, kind, space, own.spaces[kind]) if own and is_renumbered else [])
    matched = dict(zip(labelled, map(_Labelled, *matches)))
    by_split = [[matched.get(run, run) for run in its_runs] for its_runs in runs.values()]
    joined = driver.run("Joining false triples", partial(_join, driver, graph.counts, lasting), by_split)
    false_triples = {split: load for split, (load, _) in zip(runs, joined)}
    return replace(graph, false_triples=false_triples, skipped=skipped, skipped_false_triples=sum(n for _, n in joined))


def _keep(driver: Driver, split: str, has_own_ids: bool, rows: pa.Table) -> Kept | _Labelled:
    if not pa.types.is_integer(rows["head"].type):
        entities = pa.chunked_array(rows["head"].chunks + rows["tail"].chunks)
        return _Labelled(driver.keep(entities.combine_chunks()), driver.keep(rows["relation"].combine_chunks()))
    if not has_own_ids:
        raise ValueError(
            f"the false triples of {split} are ids, but the input has labels, which get their ids only now. Give "
            "labels, or if those integers are labels, pass integers='labels'"
        )
    return driver.keep(np.column_stack([rows[role].to_numpy() for role in ROLES]))


def _join(
    driver: Driver, counts: tuple[int, int], lasting: Sequence[Sequence[Kept]], runs: Sequence[Kept]
) -> tuple[Kept, int]:
    """Returns a split's false triples, and how many are left out. `lasting` takes the input's ids to the graph's."""
    tables = [np.concatenate([*(load() for load in parts), [MISSING]]) if parts else None for parts in lasting]
    arrays = [np.empty((0, 3), np.int32)]
    for run in runs:
        arrays.append(run().astype(np.int32))
        for ids, table in zip(arrays[-1].T, (*tables, tables[0])):
            if table is not None and not isinstance(run, _Labelled):
                ids[:] = table.take(ids, mode="clip")
    triples = np.concatenate(arrays)
    is_known = ((triples >= 0) & (triples < (*counts, counts[0]))).all(axis=1)
    return driver.keep(triples[is_known]), int(np.count_nonzero(~is_known))


def settle_false_triples(driver: Driver, graph: ChunkedGraph, drop_duplicates: bool) -> ChunkedGraph:
    """Checks the false triples against the graph's final splits, and follows the option `drop_duplicates`."""
    for split in graph.false_triples:
        if split not in graph.splits:
            raise ValueError(f"false_triples has {split!r}, but the graph's splits are {list(graph.splits)}")
    kept = {split: graph.false_triples[split] for split in graph.splits if split in graph.false_triples}
    if kept and drop_duplicates:
        firsts = partial(_keep_firsts, driver)
        kept = dict(zip(kept, driver.run("Removing duplicates from false triples", firsts, list(kept.values()))))
    return replace(graph, false_triples=kept)


def _keep_firsts(driver: Driver, load: Kept) -> Kept:
    triples = load()
    return driver.keep(triples[are_first(triples)])
