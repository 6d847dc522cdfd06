"""Random splits of a set of triples into train, valid and test.

In `KGDataset.read` and `prepare`, each triple draws a number from the seed and its own ids, and low draws go to train.
So does the lowest draw of each entity and each relation, which is nearly always there already. Equal triples draw
alike, so none leaks. `from_triples` and `from_dataframe` shuffle the rows instead.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Tuple

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.hashing import hash_triples
from raykg.ingest.chunks import ORIGINAL_IDS, Chunk, ChunkedGraph, Driver, Kept, take
from raykg.readers.interface import PARTS

Triples = NDArray[np.int32]
# The lowest draw among the triples of each entity, and of each relation.
LowestDraws = Tuple[NDArray[np.uint32], NDArray[np.uint32]]


def checked_shares(split: Sequence[float]) -> list[float]:
    """Returns the argument `split` as three shares that add up to 1."""
    if np.shape(split) != (3,):
        raise ValueError(f"split must be three shares, for train, valid and test, not {split!r}")
    shares = [checks.number(f"split's {part} share", share, maximum=1.0) for part, share in zip(PARTS, split)]
    if not math.isclose(sum(shares), 1.0, abs_tol=1e-6):
        raise ValueError(f"split must add up to 1, but {split!r} adds up to {sum(shares):g}")
    if not shares[0]:
        raise ValueError(f"split={split!r} leaves no training triples")
    return shares


def check_all_train(filled: Iterable[str], has_candidates: bool) -> None:
    """Refuses to split an input that is split already. `filled` names its splits that have triples."""
    if has_candidates:
        raise ValueError("split cannot apply to an input with candidates, which belong to its own splits")
    others = [name for name in filled if name != "train"]
    if others:
        raise ValueError(f"split needs an input that is all train, and this one has {' and '.join(others)} already")


def split_train(driver: Driver, graph: ChunkedGraph, shares: Sequence[float], seed: int) -> ChunkedGraph:
    """Replaces the splits of a graph, of which only train has triples, with train, valid and test."""
    chunks = graph.splits["train"]
    lowest = driver.run_one("Splitting (1/2)", partial(_keep_lowest, driver, *graph.counts, seed), chunks)
    firsts = np.cumsum([0, *map(len, chunks)]).tolist()
    groups = driver.grouped(list(zip(firsts, chunks)), lambda item: item[1].n_bytes)
    by_group = driver.run("Splitting (2/2)", partial(_deal_chunks, driver, lowest, shares, seed), groups)
    return graph.with_chunks(dict(zip(PARTS, zip(*(parts for group in by_group for parts in group)))))


def _keep_lowest(driver: Driver, n_entity: int, n_relation: int, seed: int, chunks: Sequence[Chunk]) -> list[Kept]:
    return list(map(driver.keep, lowest_draws((each.load()["triples"] for each in chunks), n_entity, n_relation, seed)))


def _deal_chunks(
    driver: Driver, lowest: Sequence[Kept], shares: Sequence[float], seed: int, chunks: Sequence[tuple[int, Chunk]]
) -> list[list[Chunk]]:
    draws, dealt = (lowest[0](), lowest[1]()), []
    for first, chunk in chunks:
        rows = dict(chunk.load())
        if driver.keeps_original_ids:
            rows[ORIGINAL_IDS] = np.arange(first, first + len(chunk))
        parts = deal(rows["triples"], draws, shares, seed)
        dealt.append([driver.keep_chunk(take(rows, np.flatnonzero(parts == part))) for part in range(len(PARTS))])
    return dealt


def lowest_draws(chunks: Iterable[Triples], n_entity: int, n_relation: int, seed: int) -> LowestDraws:
    """Goes through all the triples, each chunk int32 [triple, 3], to find what `deal` needs to know of them."""
    entities, relations = (np.full(size, 2**32 - 1, np.uint32) for size in (n_entity, n_relation))
    for triples in chunks:
        draws = _draws(triples, seed)
        for ids, lowest in zip(triples.T, (entities, relations, entities)):
            np.minimum.at(lowest, ids, draws)
    return entities, relations


def deal(triples: Triples, lowest: LowestDraws, shares: Sequence[float], seed: int) -> NDArray[np.int64]:
    """Returns [triple]: 0 for train, 1 for valid and 2 for test. `triples` may be any part of the whole."""
    draws = _draws(triples, seed)
    parts = (np.cumsum(shares[:2]) / sum(shares) * 2**32).searchsorted(draws, "right")
    for ids, its_lowest in zip(triples.T, (*lowest, lowest[0])):
        parts[its_lowest[ids] == draws] = 0
    return np.asarray(parts)


def shuffled_rows(n_row: int, split: Sequence[float], seed: int) -> dict[str, NDArray[np.int64]]:
    """Deals rows to train, valid and test in exactly the shares `split`. Each gets int64 [triple], ascending."""
    shares = checked_shares(split)
    ends = np.rint(np.cumsum(shares[:2]) / sum(shares) * n_row).astype(np.int64)
    if ends[0] == 0:
        raise ValueError(f"split={split!r} leaves no training triples out of {n_row}")
    order = np.random.default_rng(checks.integer("seed", seed)).permutation(n_row)
    return {part: np.sort(rows) for part, rows in zip(PARTS, np.split(order, ends))}


def warn_of_unseen(triples: Mapping[str, Triples], n_entity: int, n_relation: int, stacklevel: int) -> None:
    """Warns if a split has left valid or test triples with an entity or a relation that train lacks."""
    entities, relations = np.zeros(n_entity, bool), np.zeros(n_relation, bool)
    entities[triples["train"][:, ::2]] = relations[triples["train"][:, 1]] = True
    heads, kinds, tails = np.concatenate([triples["valid"], triples["test"]]).T
    n_unseen = np.count_nonzero(~(entities[heads] & relations[kinds] & entities[tails]))
    if n_unseen:
        warnings.warn(
            f"{n_unseen:,} of the {len(heads):,} valid and test triples have an entity or a relation that train lacks, "
            "which a model cannot learn. KGDataset.read(data, split=...) keeps every one of them in train",
            stacklevel=stacklevel + 1,
        )


def _draws(triples: Triples, seed: int) -> NDArray[np.uint32]:
    return (hash_triples(triples, seed) >> np.uint64(32)).astype(np.uint32)
