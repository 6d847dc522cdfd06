"""Counting how often each triple's (head, relation) and (relation, tail) occur in its split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.graph.partition import HEAD, TAIL
from raykg.graph.shards import query_keys_of
from raykg.ids.arrays import to_batch
from raykg.ids.hashing import mix, spread
from raykg.store.preparing.exchange import Question, Replies, answer, cut
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


def count_queries(work: Workspace, split: str, chunks: Sequence[Parcel], folder: Folder) -> Replies:
    """A chunk collects the counts for its heads, then those for its tails."""
    title, n_slices = f"Counting queries in {split}", work.n_slices(16 * sum(map(len, chunks)))
    questions = work.run(f"{title} (1/2)", partial(_ask, folder, n_slices), chunks)
    return answer(work, f"{title} (2/2)", folder, questions, _count)


def _ask(folder: Folder, n_slices: int, chunk: Parcel) -> Question:
    triples = chunk.columns()["triples"]
    keys = np.concatenate([query_keys_of(triples, HEAD), ~query_keys_of(triples, TAIL)])  # no key is negative by itself
    return Question.write(folder, *cut(to_batch({"key": keys}), spread(mix(keys), n_slices), n_slices))


def _count(rows: pa.Table) -> NDArray[np.uint32]:
    _, query, counts = np.unique(rows["key"].to_numpy(), return_inverse=True, return_counts=True)
    return counts.astype(np.uint32)[query]
