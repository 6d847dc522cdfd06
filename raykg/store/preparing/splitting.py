"""A seeded split into train, valid and test, in which every entity and relation is seen in training.

Each triple draws a number from the seed and its own ids, and low draws go to train. So does the lowest draw of each
entity and each relation, which is nearly always there already. Equal triples draw alike, so none leaks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.readers.interface import PARTS
from raykg.store.columns import to_batch
from raykg.store.folder import Folder
from raykg.store.hashing import hash_triples
from raykg.store.preparing.chunks import Graph
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work


def split_train(work: Work, graph: Graph, shares: Sequence[float], seed: int) -> None:
    chunks, scratch = graph.splits["train"], work.scratch()
    find = partial(_lowest_draws, graph.scratch, graph.n_entity, graph.n_relation_type, seed)
    lowest = work.run_one("Splitting (1/2)", find, chunks)
    ends = np.cumsum(shares[:2]) / sum(shares) * 2**32
    groups = [chunks[group.start : group.stop] for group in work.groups(12 * len(chunk) for chunk in chunks)]
    dealt = [
        parts
        for group in work.run("Splitting (2/2)", partial(_deal, scratch, lowest, ends, seed), groups)
        for parts in group
    ]
    graph.replace_chunks({name: list(filter(len, parts)) for name, parts in zip(PARTS, zip(*dealt))}, scratch)


def _draws(triples: NDArray[np.int32], seed: int) -> NDArray[np.uint32]:
    return (hash_triples(triples, seed) >> np.uint64(32)).astype(np.uint32)


def _lowest_draws(folder: Folder, n_entity: int, n_relation: int, seed: int, chunks: Sequence[Parcel]) -> Parcel:
    """One part for the entities, and one for the relations."""
    entities, relations = (np.full(size, 2**32 - 1, np.uint32) for size in (n_entity, n_relation))
    for chunk in chunks:
        triples = chunk.columns()["triples"]
        draws = _draws(triples, seed)
        for column, lowest in ((HEAD, entities), (RELATION, relations), (TAIL, entities)):
            np.minimum.at(lowest, triples[:, column], draws)
    return Parcel.write(folder, [to_batch({"draw": lowest}) for lowest in (entities, relations)])


def _deal(
    folder: Folder, lowest: Parcel, ends: NDArray[np.float64], seed: int, chunks: Sequence[Parcel]
) -> list[list[Parcel]]:
    entities, relations = (lowest.columns(part)["draw"] for part in range(2))
    dealt = []
    for chunk in chunks:
        triples = chunk.columns()["triples"]
        draws = _draws(triples, seed)
        parts = ends.searchsorted(draws, "right")
        for column, its_lowest in ((HEAD, entities), (RELATION, relations), (TAIL, entities)):
            parts[its_lowest[triples[:, column]] == draws] = 0
        dealt.append([Parcel.of(folder, {"triples": triples[parts == part]}) for part in range(len(PARTS))])
    return dealt
