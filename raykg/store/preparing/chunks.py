"""Cutting an input into chunks: runs of triples that one task can hold."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Dict, List, TypeVar

import numpy as np
import pyarrow as pa

from raykg.folders import Folder
from raykg.ids.arrays import Columns
from raykg.ids.vocabulary import ENTITIES, RELATIONS, Vocabulary
from raykg.readers.interface import Input, Piece, Skipped, extra_column
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace

T = TypeVar("T")

# For each split, its chunks in order. Each has "triples" in global ids, the `extra_column` of each name, and any
# candidates that differ from triple to triple.
Splits = Dict[str, List[Parcel]]

_WORKING_BYTES_PER_ROW = 32


@dataclass
class ChunkedGraph:
    """An input once its labels are ids. The phases change it in place."""

    vocabulary: Vocabulary
    extra: dict[str, np.dtype[Any]]
    """The dtype of each extra column."""
    splits: Splits
    scratch: Folder
    """Where the chunks are."""
    shared_candidates: dict[str, Parcel] = field(default_factory=dict)
    """The rows of candidates that all of a split's triples share, by the name of their file in the store."""

    @property
    def counts(self) -> tuple[int, int]:
        """The number of entities, and of relations."""
        return self.vocabulary.spaces[ENTITIES].size, self.vocabulary.spaces[RELATIONS].size

    @property
    def sizes(self) -> dict[str, int]:
        """The number of triples in each split."""
        return {name: sum(map(len, chunks)) for name, chunks in self.splits.items()}

    @property
    def no_rows(self) -> Columns:
        """The columns of a chunk without triples."""
        columns = {extra_column(name): np.empty(0, dtype) for name, dtype in self.extra.items()}
        return {"triples": np.empty((0, 3), np.int32), **columns}

    def replace_chunks(self, splits: Splits, scratch: Folder) -> None:
        """Takes new chunks, which are in `scratch`, and removes the old ones."""
        self.scratch.remove()
        self.splits, self.scratch = splits, scratch


def regrouped(items: Iterable[T], like: Mapping[str, Sized]) -> dict[str, list[T]]:
    """Deals items, one for each chunk of all the splits, back to their splits."""
    remaining = iter(items)
    return {name: list(itertools.islice(remaining, len(chunks))) for name, chunks in like.items()}


def read_splits(
    work: Workspace, source: Input, skipped: Skipped, function: Callable[[pa.Table], T]
) -> dict[str, list[T]]:
    """Returns `function` of each chunk of each split. What reading leaves out is added to `skipped`."""
    splits = {}
    for name, pieces in source.splits.items():
        splits[name] = read_pieces(work, f"Reading {name}", pieces, skipped, function)
        if name == "train" and not splits[name]:
            raise source.no_training_triples(skipped)
    return splits


def read_pieces(
    work: Workspace, title: str, pieces: Sequence[Piece], skipped: Skipped, function: Callable[[pa.Table], T]
) -> list[T]:
    """Reads pieces in tasks, and returns `function` of each chunk, in order."""
    groups = work.grouped(pieces, lambda piece: piece.n_bytes)
    chunks = []
    for results, left_out in work.run(title, partial(_read, work.task_bytes, function), groups):
        chunks += results
        skipped.update(left_out)
    return chunks


def _read(n_bytes: int, function: Callable[[pa.Table], T], pieces: Sequence[Piece]) -> tuple[list[T], Skipped]:
    skipped = Skipped()
    batches = (batch for piece in pieces for batch in piece.batches(skipped))
    return list(map(function, in_chunks(batches, n_bytes))), skipped


def in_chunks(batches: Iterable[pa.RecordBatch], n_bytes: int) -> Iterator[pa.Table]:
    """The same rows, in tables that take about `n_bytes` to work on. None is empty."""
    held: list[pa.RecordBatch] = []
    room = n_bytes
    for batch in filter(len, batches):
        if held and batch.schema != held[0].schema:  # as an extra column's type may, from file to file
            yield pa.Table.from_batches(held)
            held, room = [], n_bytes
        row_bytes = batch.nbytes // len(batch) + _WORKING_BYTES_PER_ROW
        while len(batch):
            held.append(batch.slice(0, room // row_bytes + 1))
            batch, room = batch.slice(len(held[-1])), room - len(held[-1]) * row_bytes
            if room <= 0:
                yield pa.Table.from_batches(held)
                held, room = [], n_bytes
    if held:
        yield pa.Table.from_batches(held)
