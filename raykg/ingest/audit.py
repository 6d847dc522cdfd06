"""Duplicates, unseen entities and leakage between splits: legal in a graph, but they colour a model's scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.ids.arrays import from_batch, in_one_piece, to_batch, to_numpy
from raykg.ids.hashing import bits, cached_runs, hash_triples, mix, pair_keys, spread
from raykg.ingest.chunks import Chunk, ChunkedGraph, Driver, RowValues, take
from raykg.readers.interface import extra_column

Triples = NDArray[np.int32]

_KEYS_IN_A_SHARE = 1 << 13


def audit(triples: Mapping[str, Triples], n_entity: int, n_relation: int) -> dict[str, dict[str, int]]:
    """Returns what `KGDataset.audit` does for a graph without extra columns."""
    train = triples.get("train", np.empty((0, 3), np.int32))
    others = {part: split for part, split in triples.items() if part != "train"}
    train_keys, *keys = _sorted_keys([_near([train], others), *others.values()], n_entity, n_relation)
    seen_entities, seen_relations = np.zeros(n_entity, bool), np.zeros(n_relation, bool)
    for run in cached_runs(len(train) if others else 0):
        for ids, seen in zip(train[run].T.astype(np.intp, order="C"), (seen_entities, seen_relations, seen_entities)):
            seen[ids] = True

    found = {"train": {"duplicates": int(np.count_nonzero(~are_first(train)))}}
    for (part, split), own in zip(others.items(), keys):
        side, of_pair = own & 3, own - own % (4 * n_relation)
        found[part] = {
            "duplicates": int(np.count_nonzero(own[1:] == own[:-1])),
            "unseen_entities": _n_unseen(split[:, ::2], seen_entities),
            "unseen_relations": _n_unseen(split[:, 1], seen_relations),
            "in_train": _n_among(own, 1, train_keys),
            "mirror_in_train": _n_among(own - 2 * side + 2, 1, train_keys),
            "linked_in_train": _n_among(of_pair, 4 * n_relation, train_keys),
        }
    return {part: found[part] for part in triples}


def count_linked(train: Iterable[Triples], others: Mapping[str, Triples]) -> dict[str, int]:
    """Counts each of the other splits' triples whose two entities train links. It takes train in runs of any size."""
    linked = np.sort(pair_keys(_near(train, others)))
    return {part: _n_among(np.sort(pair_keys(triples)), 1, linked) for part, triples in others.items()}


def count_given_away(train: Triples, added: Triples, held_out: Triples) -> int:
    """Counts the distinct `added` triples that are in `held_out`, or whose mirrors are, and that `train` lacks."""
    added = _near([added], {"held out": held_out})
    if not len(added):
        return 0
    known = np.concatenate([_near([train], {"added": added}), added])
    new = added[are_first(known)[-len(added) :]]
    return int(np.count_nonzero(~are_first(np.concatenate([held_out, held_out[:, ::-1], new]))[2 * len(held_out) :]))


def _near(train: Iterable[Triples], others: Mapping[str, Triples]) -> Triples:
    """Returns train's triples between two entities that the others link too, and by chance a few more."""
    is_wanted = np.zeros(min(16 * sum(map(len, others.values())), 1 << 28), bool)

    def places(triples: Triples) -> NDArray[np.int64]:
        return spread(mix(pair_keys(triples)), len(is_wanted))

    for run in _in_runs(others.values()):
        is_wanted[places(run)] = True
    kept = (run.compress(is_wanted.take(places(run)), axis=0) for run in _in_runs(train if len(is_wanted) else ()))
    return np.concatenate([np.empty((0, 3), np.int32), *kept])


def _in_runs(arrays: Iterable[Triples]) -> Iterator[Triples]:
    return (triples[run] for triples in arrays for run in cached_runs(len(triples)))


def count_not_after_train(times: Mapping[str, Iterable[NDArray[Any]]]) -> dict[str, int]:
    """Counts each other split's rows that are no later than train's last, given the times of every split in runs."""
    last = max((run.max() for run in times.get("train", ()) if len(run)), default=-np.inf)
    others = {part: runs for part, runs in times.items() if part != "train"}
    return {part: sum(int(np.count_nonzero(run <= last)) for run in runs) for part, runs in others.items()}


def are_first(triples: Triples, columns: Sequence[NDArray[Any]] = ()) -> NDArray[np.bool_]:
    """Returns [triple]: false for a row that repeats an earlier one. Triples may also differ in `columns`."""
    rows, is_first = _may_repeat([triples, *columns]), np.ones(len(triples), bool)
    head, relation, tail = triples.take(rows, axis=0).T.astype(np.int64)
    numbers = np.unique(head << 32 | relation, return_inverse=True)[1] << 32 | tail
    for values in (np.unique(bits(each[rows]), return_inverse=True)[1] for each in columns):
        numbers = np.unique(numbers, return_inverse=True)[1] * len(rows) + values
    is_first[rows] = False
    is_first[rows[np.unique(numbers, return_index=True)[1]]] = True
    return is_first


def _may_repeat(columns: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    """Returns the rows that share their hash with another. Those with the same hash are in order.

    A row's *key* is its hash, with its number in the lowest bits. Sorting all the keys is slow, and so is one large
    hash table. So they are dealt by their top byte, and a table that fits in the cache rules out most of each share.
    """
    n_row = len(columns[0])
    keys, row_bits = np.arange(n_row, dtype=np.uint64), np.uint64(2 ** n_row.bit_length() - 1)
    bounds = [np.zeros(257, np.int64)]
    for run in cached_runs(n_row):
        some = _hashes(*(values[run] for values in columns), seed=1) & ~row_bits | keys[run]  # 0 has dealt the buckets.
        top = (some >> np.uint64(56)).astype(np.uint8)
        keys[run] = some.take(np.argsort(top, kind="stable"))
        bounds.append(run.start + np.append(0, np.bincount(top, minlength=256).cumsum()))
    suspects, step = [], max(_KEYS_IN_A_SHARE * 256 // (n_row + 1), 1)
    for share in range(0, 256, step):
        some = np.concatenate([keys[ends[share] : ends[min(share + step, 256)]] for ends in bounds])
        table, numbers = np.empty(min(16 * len(some), 1 << 30), np.int32), np.arange(len(some), dtype=np.int32)
        places = spread(some << np.uint64(8) & ~(row_bits << np.uint64(8)), len(table))
        table[places] = numbers
        table[places[table.take(places) != numbers]] = -1
        some = np.sort(some[table.take(places) < 0])
        is_tied = np.append((some[1:] ^ some[:-1]) <= row_bits, False)[: len(some)]
        suspects.append(some[is_tied | np.roll(is_tied, 1)])
    return np.asarray(np.concatenate(suspects) & row_bits, np.int64)


def remove_duplicates(driver: Driver, graph: ChunkedGraph) -> ChunkedGraph:
    """Keeps only the first, within each split, of triples that are equal in every extra column too."""
    rows_of, splits = partial(_compared, ["triples", *map(extra_column, graph.extra)]), dict(graph.splits)
    for split in (split for split, size in graph.sizes.items() if size):
        title, chunks = f"Removing duplicates from {split}", graph.splits[split]
        n_bytes = sum(chunk.n_bytes for chunk in chunks)
        is_first = driver.across_chunks(title, chunks, rows_of, _hash_of_row, _is_first, n_bytes)
        splits[split] = driver.run(title, partial(_keep_firsts, driver, is_first), list(enumerate(chunks)))
    kept = graph.with_chunks(splits)
    return replace(kept, n_duplicates_removed=sum(graph.sizes.values()) - sum(kept.sizes.values()))


def _compared(names: Sequence[str], chunk: Chunk) -> pa.Table:
    rows = chunk.load()
    return pa.table(to_batch({name: rows[name] for name in names}))


def _hash_of_row(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    return _hashes(*from_batch(rows).values(), seed=0)


def _hashes(triples: Triples, *columns: NDArray[Any], seed: int) -> NDArray[np.uint64]:
    hashes = hash_triples(triples, seed)
    for values in columns:
        hashes = mix(hashes ^ bits(values))
    return hashes


def _is_first(rows: pa.Table) -> NDArray[np.bool_]:
    triples, *columns = (to_numpy(in_one_piece(column)) for column in rows.columns)
    return are_first(triples, columns) if len(rows) else np.zeros(0, bool)


def _keep_firsts(driver: Driver, is_first: RowValues, numbered: tuple[int, Chunk]) -> Chunk:
    place, chunk = numbered
    return driver.keep_chunk(take(chunk.load(), np.flatnonzero(is_first(place))))


def _sorted_keys(arrays: list[Triples], n_entity: int, n_relation: int) -> Iterator[NDArray[np.int64]]:
    """For each array, a number for each triple, ascending, which equal triples share and no others.

    It is `4 * (pair * n_relation + relation) + side`, so one sort also brings a triple's mirror and the other triples
    between its entities together. The side is 0 if the head is the lower of those, 2 if the tail is, and 1 for a loop.
    """
    every_pair = None
    if 4 * n_entity * n_entity * n_relation > np.iinfo(np.int64).max:
        every_pair = np.sort(np.concatenate([pair_keys(triples) for triples in arrays]))
    for triples in arrays:
        keys = np.empty(len(triples), np.int64)
        for run in cached_runs(len(triples)):
            head, relation, tail = triples[run].T.astype(np.int64, order="C")
            if every_pair is None:
                pairs = np.minimum(head, tail) * n_entity + np.maximum(head, tail)
            else:
                pairs = every_pair.searchsorted(pair_keys(triples[run]))
            keys[run] = 4 * (pairs * n_relation + relation) + 1 + np.sign(head - tail)
        keys.sort()
        yield keys


def _n_unseen(ids: NDArray[np.int32], seen: NDArray[np.bool_]) -> int:
    return len(np.unique(ids[~seen[ids]]))


def _n_among(firsts: NDArray[np.int64], width: int, ascending: NDArray[np.int64]) -> int:
    """Counts the ranges, of `width` numbers from each of `firsts` on, that have one of the `ascending` numbers."""
    following = ascending.take(ascending.searchsorted(firsts), mode="clip") if len(ascending) else firsts - 1
    return int(np.count_nonzero((firsts <= following) & (following < firsts + width)))
