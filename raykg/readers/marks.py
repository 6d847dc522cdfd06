"""Columns that mark rows by their values, as true or false or with their split, and dividing an input by those."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from raykg.readers.interface import PARTS, Piece, Skipped, shorten
from raykg.readers.selection import SIGN, SPLIT, TRUTH, Selection
from raykg.readers.splits import SPLIT_HINTS, SPLITS
from raykg.readers.tables import RowPiece, as_false, is_among

N_TOP_VALUES = 100
SIGNS = frozenset({"1", "+1", "1.0", "-1", "-1.0"})

_ROWS_TO_COUNT = 3


def with_unread_marks(selection: Selection, column_at: Callable[[int], Any]) -> Selection:
    """Marks an unread column that starts with just 1 and -1, or just names of splits, whatever it is called.

    `column_at` gives the column at a position as an array or a list, or at least its first `N_TOP_VALUES` values.
    """
    if "head" not in selection:
        return selection
    positions = dict(selection.positions)
    unread = (at for at in range(len(selection.names)) if at == positions.get(SIGN) or at not in positions.values())
    values = {at: _top_values(column_at(at)) for at in unread}
    splits = [at for at, its in values.items() if its and its.issubset(SPLIT_HINTS)]
    if splits and SPLIT not in selection:
        positions[SPLIT] = splits[0]
    # The column named `label` is marked already. It keeps the mark unless it has other things than truth values.
    is_taken = SIGN in selection and len(values.get(positions.get(SIGN, -1), ())) <= 2
    signs = [at for at, its in values.items() if its and its <= SIGNS and (len(its) > 1 or not is_taken)]
    if signs:
        positions[SIGN] = max(signs, key=lambda at: (len(values[at]), "-1" not in values[at], at))
    return replace(selection, positions=positions)


def may_mark_rows(kind: pa.DataType) -> bool:
    """Whether a column of this type holds numbers or text."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
    return bool(is_text or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _top_values(column: Any) -> set[str]:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        column = column[:N_TOP_VALUES].to_pylist() if may_mark_rows(column.type) else []
    values = (value for value in itertools.islice(column, N_TOP_VALUES) if isinstance(value, (str, numbers.Number)))
    return {str(value).strip().lower() for value in values} - {"", "nan"}


def are_row_numbers(values: Sequence[str]) -> bool:
    """Whether there are a few values at least, and they count up in steps of one."""
    if len(values) < _ROWS_TO_COUNT or not (values[0].isdecimal() and len(values[0]) < 19):
        return False
    return all(value == str(number) for number, value in enumerate(values, int(values[0])))


@dataclass(frozen=True)
class RowsOfSplit(Piece):
    """The rows of `source` whose split is one of `values`. Just one such piece of a source `counts` what is skipped."""

    source: RowPiece
    values: tuple[str, ...]
    counts: bool

    def error_about(self, column: str, value: str | None, problem: str) -> ValueError:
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
    sides = [piece, as_false(piece)] if TRUTH in piece.selection else [piece]
    for table in (table for side in sides for table in side.marked(Skipped())):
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
