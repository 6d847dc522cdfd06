"""Removing the repeats of a triple within a split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.store.columns import to_batch, to_numpy
from raykg.store.folder import Folder
from raykg.store.hashing import hash_triples, spread
from raykg.store.preparing.exchange import Answers, Question, answer, cut
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work


def without_repeats(work: Work, split: str, chunks: Sequence[Parcel], scratch: Folder) -> list[Parcel]:
    """New chunks in `scratch`, with the first of each triple."""
    if not any(map(len, chunks)):
        return [Parcel.write(scratch, [chunk.part()]) for chunk in chunks]
    title, folder = f"Removing duplicates from {split}", work.scratch()
    n_slices = work.n_slices(12 * sum(map(len, chunks)))
    questions = work.run(f"{title} (1/3)", partial(_ask, folder, n_slices), chunks)
    firsts = answer(work, f"{title} (2/3)", folder, questions, _is_first)
    kept = work.run(f"{title} (3/3)", partial(_keep_firsts, scratch, firsts), list(enumerate(chunks)))
    folder.remove()
    return kept


def _ask(folder: Folder, n_slices: int, chunk: Parcel) -> Question:
    triples = chunk.columns()["triples"]
    slice_of = spread(hash_triples(triples), n_slices)
    return Question.write(folder, *cut(to_batch({"triples": triples}), slice_of, n_slices))


def _is_first(rows: pa.Table) -> NDArray[np.bool_]:
    triples = to_numpy(rows["triples"].combine_chunks())
    whole = pa.Array.from_buffers(pa.binary(12), len(triples), [None, pa.py_buffer(triples.reshape(-1))])
    codes = whole.dictionary_encode().indices.to_numpy()  # which count up in order of first appearance
    return np.diff(np.maximum.accumulate(codes), prepend=-1) > 0


def _keep_firsts(folder: Folder, firsts: Answers, numbered: tuple[int, Parcel]) -> Parcel:
    place, chunk = numbered
    return Parcel.write(folder, [chunk.part().filter(firsts.collect(place))])
