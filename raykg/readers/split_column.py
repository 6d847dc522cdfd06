"""Sends rows to the splits that a column named `split` gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from raykg.readers.interface import PARTS, Piece, Skipped
from raykg.readers.messages import shorten
from raykg.readers.rows import RowPiece, is_among
from raykg.readers.selection import SPLIT
from raykg.readers.splits import SPLITS


@dataclass(frozen=True)
class RowsOfSplit(Piece):
    """The rows of `source` whose split is one of `values`. Just one such piece of a source `counts` what is skipped."""

    source: RowPiece
    values: tuple[str, ...]
    counts: bool

    def error_about(self, column: str, value: str, problem: str) -> ValueError:
        return self.source.error_about(column, value, problem)

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for table in self.source.marked(skipped if self.counts else Skipped()):
            yield self.source.unmarked(table.filter(is_among(table[SPLIT], self.values)))


def follow_split_column(splits: Mapping[str, Sequence[Piece]]) -> dict[str, list[Piece]]:
    """Divides each split whose column names more than one. Finding that out takes a pass over the column."""
    divided: dict[str, list[Piece]] = {"train": []}
    for part, pieces in splits.items():
        values = [_values(piece) for piece in pieces]
        every_value = set().union(*values)
        # A value that names no split stands for itself, since it may well be one under another name.
        named = {SPLITS.get(value, value) for value in every_value}
        for piece, its_values in zip(pieces, values):
            if len(named) > 1 and its_values and isinstance(piece, RowPiece):
                for its_part, its_piece in _divide(piece, its_values):
                    divided.setdefault(its_part, []).append(its_piece)
            else:
                divided.setdefault(part, []).append(piece)
    return {part: divided.get(part, []) for part in (*PARTS, *splits) if part in divided or part in splits}


def _values(piece: Piece) -> set[str]:
    """A piece's distinct splits, or enough of them to show that they are none."""
    if not isinstance(piece, RowPiece) or SPLIT not in piece.selection:
        return set()
    if SPLIT in piece.selection.fixed:
        return {str(piece.selection.fixed[SPLIT] or "").lower()}
    values: set[str] = set()
    for table in piece.marked(Skipped()):
        values.update(table[SPLIT].unique().to_pylist())
        if len(values) > len(SPLITS):
            break
    return values


def _divide(piece: RowPiece, values: set[str]) -> Iterator[tuple[str, Piece]]:
    if unknown := sorted(values - set(SPLITS)):
        at = piece.selection.positions.get(SPLIT)
        name = "split" if at is None else piece.selection.names[at]
        extra = [name] if piece.selection.has_names else {"split": at}
        problem = (
            f"the column {name!r} has {shorten(unknown[0])}, which is not train, valid or test. Rename its values, or "
            f"to read all rows as one split and keep the column, pass extra={extra}"
        )
        raise piece.error_about(SPLIT, unknown[0], problem)
    parts = [part for part in PARTS if part in map(SPLITS.get, values)]
    for part in parts:
        its_values = tuple(value for value in sorted(values) if SPLITS[value] == part)
        yield part, RowsOfSplit(piece.name, piece.n_bytes, piece, its_values, counts=part == parts[0])
