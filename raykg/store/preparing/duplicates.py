"""Removing the repeats of a triple within a split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids.arrays import to_batch, to_numpy
from raykg.ids.hashing import bits, hash_triples, mix, spread
from raykg.readers.interface import extra_column
from raykg.store.preparing.chunks import ChunkedGraph
from raykg.store.preparing.exchange import Question, Replies, answer, cut
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


def remove_duplicates(work: Workspace, graph: ChunkedGraph) -> int:
    """Keeps each split's first of equal triples, extra columns included. Returns how many were removed."""
    n_before, scratch, columns = sum(graph.sizes.values()), work.scratch(), list(map(extra_column, graph.extra))
    kept = {name: _without_repeats(work, name, chunks, columns, scratch) for name, chunks in graph.splits.items()}
    graph.replace_chunks(kept, scratch)
    return n_before - sum(graph.sizes.values())


def _without_repeats(
    work: Workspace, split: str, chunks: Sequence[Parcel], columns: Sequence[str], scratch: Folder
) -> list[Parcel]:
    if not any(map(len, chunks)):
        return [Parcel.write(scratch, [chunk.part()]) for chunk in chunks]
    title, folder = f"Removing duplicates from {split}", work.scratch()
    n_slices = work.n_slices((12 + 8 * len(columns)) * sum(map(len, chunks)))
    questions = work.run(f"{title} (1/3)", partial(_ask, folder, n_slices, columns), chunks)
    firsts = answer(work, f"{title} (2/3)", folder, questions, _is_first)
    kept = work.run(f"{title} (3/3)", partial(_keep_firsts, scratch, firsts), list(enumerate(chunks)))
    folder.remove()
    return kept


def _ask(folder: Folder, n_slices: int, columns: Sequence[str], chunk: Parcel) -> Question:
    """Each row asks with a key of int32 words: its triple, and two for each column."""
    rows = chunk.columns()
    hashes, words = hash_triples(rows["triples"]), [rows["triples"]]
    for values in (bits(rows[column]) for column in columns):
        hashes = mix(hashes ^ values)
        words.append(values.view(np.int32).reshape(-1, 2))
    return Question.write(folder, *cut(to_batch({"key": np.hstack(words)}), spread(hashes, n_slices), n_slices))


def _is_first(rows: pa.Table) -> NDArray[np.bool_]:
    keys = to_numpy(rows["key"].combine_chunks())
    whole = pa.Array.from_buffers(pa.binary(4 * keys.shape[1]), len(keys), [None, pa.py_buffer(keys.reshape(-1))])
    codes = whole.dictionary_encode().indices.to_numpy()  # which count up in order of first appearance
    return np.diff(np.maximum.accumulate(codes), prepend=-1) > 0


def _keep_firsts(folder: Folder, firsts: Replies, numbered: tuple[int, Parcel]) -> Parcel:
    place, chunk = numbered
    return Parcel.write(folder, [chunk.part().filter(firsts.collect(place))])
