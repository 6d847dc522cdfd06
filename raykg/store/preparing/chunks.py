"""Cutting an input into chunks: runs of triples that one task can hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Dict, List, TypeVar

import numpy as np
import pyarrow as pa

from raykg.readers.interface import Input, Piece, Skipped
from raykg.store.folder import Folder, Seal
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work

T = TypeVar("T")

# For each split, its chunks in order: "triples" in global ids, and any candidates that differ from triple to triple.
Splits = Dict[str, List[Parcel]]

NO_TRIPLES = np.empty((0, 3), np.int32)

_WORKING_BYTES_PER_ROW = 32


@dataclass
class Graph:
    """An input once its labels are ids."""

    n_entity: int
    n_relation_type: int
    type_offsets: dict[str, int] | None
    splits: Splits
    scratch: Folder
    """Where the chunks are."""
    files: dict[str, Seal]
    """What is in the store already: labels, and candidates that all of a split's triples share."""

    def replace_chunks(self, splits: Splits, scratch: Folder) -> None:
        self.scratch.remove()
        self.splits, self.scratch = splits, scratch


def read_splits(work: Work, source: Input, skipped: Skipped, function: Callable[[pa.Table], T]) -> dict[str, list[T]]:
    """`function` of each chunk of each split. What reading leaves out is added to `skipped`."""
    splits = {}
    for name, pieces in source.splits.items():
        splits[name] = read_pieces(work, f"Reading {name}", pieces, skipped, function)
        if name == "train" and not splits[name]:
            raise source.no_training_triples(skipped)
    return splits


def read_pieces(
    work: Work, title: str, pieces: Sequence[Piece], skipped: Skipped, function: Callable[[pa.Table], T]
) -> list[T]:
    groups = [pieces[group.start : group.stop] for group in work.groups(piece.n_bytes for piece in pieces)]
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
    held, room = [], n_bytes
    for batch in filter(len, batches):
        row_bytes = batch.nbytes // len(batch) + _WORKING_BYTES_PER_ROW
        while len(batch):
            held.append(batch.slice(0, room // row_bytes + 1))
            batch, room = batch.slice(len(held[-1])), room - len(held[-1]) * row_bytes
            if room <= 0:
                yield pa.Table.from_batches(held)
                held, room = [], n_bytes
    if held:
        yield pa.Table.from_batches(held)
