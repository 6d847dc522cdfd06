"""Recognises columns by their values: those that mark rows as false or give their splits, and row numbers."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raykg.readers.selection import SIGN, SPLIT, Selection
from raykg.readers.splits import SPLITS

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
    splits = [at for at, its in values.items() if its and its.issubset(SPLITS)]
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
    return bool(is_text or pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _top_values(column: Any) -> set[str]:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        column = column[:N_TOP_VALUES].to_pylist() if may_mark_rows(column.type) else []
    values = (value for value in itertools.islice(column, N_TOP_VALUES) if isinstance(value, (str, numbers.Real)))
    return {str(value).strip().lower() for value in values} - {"", "nan"}


def are_row_numbers(values: Sequence[str]) -> bool:
    """Whether there are a few values at least, and they count up in steps of one."""
    if len(values) < _ROWS_TO_COUNT or not (values[0].isdecimal() and len(values[0]) < 19):
        return False
    return all(value == str(number) for number, value in enumerate(values, int(values[0])))
