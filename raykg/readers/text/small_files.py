"""Parses small TSV and CSV files together, since setting up a parser for each would take most of the time.

Files in which anything is amiss are read one by one instead, so that every message and count is of one file.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from raykg.readers.interface import ROLES, Piece, Skipped
from raykg.readers.selection import MARKS
from raykg.readers.tables import RowPiece, sample_of
from raykg.readers.text.blocks import BLOCK_CHARS, LONG_BYTES
from raykg.readers.text.delimited import DelimitedPiece

P = TypeVar("P", bound=Piece)

_SMALL_BYTES = BLOCK_CHARS // 4


def batches_of(pieces: Sequence[Piece], skipped: Skipped) -> Iterator[pa.RecordBatch]:
    """The rows of each piece's `batches`, in order."""
    for group, rows in _groups(pieces):
        if rows:
            yield from filter(len, rows[0].to_batches())
        else:
            yield from (batch for piece in group for batch in piece.batches(skipped))


def samples_of(pieces: Sequence[RowPiece], n_row: int) -> Iterator[tuple[RowPiece, pa.Table | None]]:
    """Each piece, with its `sample_of`. That is None or empty if it has no good row."""
    for group, rows in _groups(pieces):
        if rows:
            triples, starts = rows[0].select(ROLES), itertools.accumulate(rows[1], initial=0)
            yield from zip(group, (triples.slice(start, min(size, n_row)) for start, size in zip(starts, rows[1])))
        else:
            yield from ((piece, sample_of(piece, n_row)) for piece in group)


def _groups(pieces: Sequence[P]) -> Iterator[tuple[Sequence[P], tuple[pa.Table, list[int]] | None]]:
    """Runs of pieces, each with what `DelimitedPiece.read_with` makes of it, or None."""
    start, is_long = 0, sum(piece.n_bytes for piece in pieces) >= LONG_BYTES
    while start < len(pieces):
        files: list[DelimitedPiece] = []
        n_bytes = 0
        while n_bytes < BLOCK_CHARS and start + len(files) < len(pieces):
            piece = pieces[start + len(files)]
            if not (isinstance(piece, DelimitedPiece) and _is_small(piece) and _are_alike(piece, *files[:1])):
                break
            files.append(piece)
            n_bytes += piece.span.text_bytes
        end = start + (len(files) or 1)
        yield pieces[start:end], files[0].read_with(files[1:], is_long) if len(files) > 1 else None
        start = end


def _is_small(piece: DelimitedPiece) -> bool:
    """Whether it is all of a small file, whose rows have no marks."""
    is_whole = piece.span.stop is None and piece.span.text_bytes <= _SMALL_BYTES
    return is_whole and not any(mark in piece.selection for mark in MARKS)


def _are_alike(*files: DelimitedPiece) -> bool:
    first, last = ((file.dialect, file.row_format, file.selection, file.options) for file in (files[0], files[-1]))
    return first == last
