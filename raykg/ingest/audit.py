"""Duplicates, unseen entities and leakage between splits: legal in a graph, but they colour a model's scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.arrays import from_batch, to_batch, to_numpy
from raykg.ids.hashing import bits, hash_triples, mix, pair_keys, spread
from raykg.ingest.chunks import Chunk, ChunkedGraph, Driver, RowValues, take
from raykg.readers.interface import extra_column

Triples = NDArray[np.int32]


def audit(triples: Mapping[str, Triples], n_entity: int, n_relation: int) -> dict[str, dict[str, int]]:
    """Returns what `KGDataset.audit` does for a graph without extra columns."""
    train = triples.get("train", np.empty((0, 3), np.int32))
    others = {part: split for part, split in triples.items() if part != "train"}
    mirrors = [split[:, ::-1] for split in others.values()]
    train_keys, *keys = _keys([train, *others.values(), *mirrors], n_entity, n_relation)
    train_keys.sort()
    seen_entities, seen_relations = np.zeros(n_entity, bool), np.zeros(n_relation, bool)
    if others:
        seen_entities[train[:, ::2]] = seen_relations[train[:, 1]] = True

    linked = count_linked([train], others)
    found = {"train": {"duplicates": _n_repeats(train_keys)}}
    for (part, split), own, mirrored in zip(others.items(), keys, keys[len(others) :]):
        found[part] = {
            "duplicates": _n_repeats(np.sort(own)),
            "unseen_entities": _n_unseen(split[:, ::2], seen_entities),
            "unseen_relations": _n_unseen(split[:, 1], seen_relations),
            "in_train": _n_among(own, train_keys),
            "mirror_in_train": _n_among(mirrored, train_keys),
            "linked_in_train": linked[part],
        }
    return {part: found[part] for part in triples}


def count_linked(train: Iterable[Triples], others: Mapping[str, Triples]) -> dict[str, int]:
    """Counts each of the other splits' triples whose two entities train links. It takes train in runs of any size."""
    pairs = {part: np.sort(pair_keys(triples)) for part, triples in others.items()}
    distinct = np.unique(np.concatenate([np.empty(0, np.int64), *pairs.values()]))
    is_linked = np.zeros(len(distinct), bool)
    # A table of hashes rules out most of train's pairs, so that few need to be sorted and searched for.
    may_be_wanted = np.zeros(min(16 * len(distinct), 1 << 28), bool)
    may_be_wanted[spread(mix(distinct), len(may_be_wanted))] = True
    for keys in map(pair_keys, train if len(distinct) else ()):
        keys = np.sort(keys[may_be_wanted[spread(mix(keys), len(may_be_wanted))]])
        places = distinct.searchsorted(keys).clip(max=len(distinct) - 1)
        is_linked[places[distinct[places] == keys]] = True
    return {part: int(np.count_nonzero(is_linked[distinct.searchsorted(keys)])) for part, keys in pairs.items()}


def count_not_after_train(times: Mapping[str, Iterable[NDArray[Any]]]) -> dict[str, int]:
    """Counts each other split's rows that are no later than train's last, given the times of every split in runs."""
    last = max((run.max() for run in times.get("train", ()) if len(run)), default=-np.inf)
    others = {part: runs for part, runs in times.items() if part != "train"}
    return {part: sum(int(np.count_nonzero(run <= last)) for run in runs) for part, runs in others.items()}


def first_rows(
    triples: Triples, n_entity: int, n_relation: int, columns: Sequence[NDArray[Any]] = ()
) -> NDArray[np.int64]:
    """Returns the row at which each distinct triple first occurs, ascending. Triples may also differ in `columns`."""
    (keys,) = _keys([triples], n_entity, n_relation)
    for values in columns:
        keys = np.unique(keys, return_inverse=True)[1] * len(keys) + np.unique(bits(values), return_inverse=True)[1]
    # Sorting values is many times as fast as sorting rows, so that is left for the rows whose key repeats.
    ascending, is_first = np.sort(keys), np.ones(len(keys), bool)
    repeats = ascending[1:][ascending[1:] == ascending[:-1]]
    rows = np.flatnonzero(pc.is_in(pa.array(keys), pa.array(repeats)).to_numpy(zero_copy_only=False))
    is_first[rows] = False
    is_first[rows[np.unique(keys[rows], return_index=True)[1]]] = True
    return np.flatnonzero(is_first)


def remove_duplicates(driver: Driver, graph: ChunkedGraph) -> ChunkedGraph:
    """Keeps only the first, within each split, of triples that are equal in every extra column too."""
    rows_of, splits = partial(_compared, ["triples", *map(extra_column, graph.extra)]), dict(graph.splits)
    for split in (split for split, size in graph.sizes.items() if size):
        title, chunks = f"Removing duplicates from {split}", graph.splits[split]
        n_bytes, find = sum(chunk.n_bytes for chunk in chunks), partial(_is_first, *graph.counts)
        is_first = driver.across_chunks(title, chunks, rows_of, _hash_of_row, find, n_bytes)
        splits[split] = driver.run(title, partial(_keep_firsts, driver, is_first), list(enumerate(chunks)))
    kept = graph.with_chunks(splits)
    return replace(kept, n_duplicates_removed=sum(graph.sizes.values()) - sum(kept.sizes.values()))


def _compared(names: Sequence[str], chunk: Chunk) -> pa.Table:
    rows = chunk.load()
    return pa.table(to_batch({name: rows[name] for name in names}))


def _hash_of_row(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    triples, *columns = from_batch(rows).values()
    hashes = hash_triples(triples)
    for values in columns:
        hashes = mix(hashes ^ bits(values))
    return hashes


def _is_first(n_entity: int, n_relation: int, rows: pa.Table) -> NDArray[np.bool_]:
    is_first = np.zeros(len(rows), bool)
    if len(rows):
        triples, *columns = (to_numpy(column.combine_chunks()) for column in rows.columns)
        is_first[first_rows(triples, n_entity, n_relation, columns)] = True
    return is_first


def _keep_firsts(driver: Driver, is_first: RowValues, numbered: tuple[int, Chunk]) -> Chunk:
    place, chunk = numbered
    return driver.keep_chunk(take(chunk.load(), np.flatnonzero(is_first(place))))


def _keys(arrays: list[Triples], n_entity: int, n_relation: int) -> list[NDArray[np.int64]]:
    """For each array, a number for each triple, which equal triples share and no others."""
    head, relation, tail = np.concatenate(arrays).T
    pairs = head.astype(np.int64) * n_relation + relation
    if n_entity * n_relation * n_entity > np.iinfo(np.int64).max:
        pairs = np.unique(pairs, return_inverse=True)[1]
    return np.split(pairs * n_entity + tail, np.cumsum([len(array) for array in arrays[:-1]], dtype=np.int64))


def _n_repeats(ascending: NDArray[np.int64]) -> int:
    return int(np.count_nonzero(ascending[1:] == ascending[:-1]))


def _n_unseen(ids: NDArray[np.int32], seen: NDArray[np.bool_]) -> int:
    return len(np.unique(ids[~seen[ids]]))


def _n_among(keys: NDArray[np.int64], ascending: NDArray[np.int64]) -> int:
    keys = np.sort(keys)  # A search for ascending keys stays in the cache.
    return int(np.count_nonzero(np.searchsorted(ascending, keys, "right") - np.searchsorted(ascending, keys, "left")))
