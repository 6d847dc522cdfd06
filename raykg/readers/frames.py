"""pandas objects as Arrow tables of labels. pandas is optional, so it is never imported."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.interface import ROLES
from raykg.readers.tables import as_text, first_bad_row


def triple_table(name: str, frame: Any, columns: Sequence[Hashable]) -> pa.Table:
    """The head, relation and tail columns of a DataFrame, as text."""
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        raise TypeError(f"{name} must be a pandas DataFrame, not {type(frame).__name__}")
    positions = [_position(name, list(frame.columns), role, column) for role, column in zip(ROLES, columns)]
    if len(set(positions)) < 3:
        raise ValueError(f"head, relation and tail must be three different columns of {name}, not {list(columns)}")
    table = {}
    for role, position in zip(ROLES, positions):
        values = frame.iloc[:, position]
        # Nulls come first, since one of them turns a column of integers into floats.
        if (row := pc.index(pa.array(values.isna()), True).as_py()) >= 0:
            raise _bad_row(name, frame, row, f"the {role} is null")
        table[role] = as_text(f"the {role} column of {name}", values, integers=True)
    if bad := first_bad_row(pa.table(table)):
        raise _bad_row(name, frame, *bad)
    return pa.table(table)


def _position(name: str, names: list[Hashable], role: str, column: Hashable) -> int:
    if names.count(column) == 1:
        return names.index(column)
    if column not in names and isinstance(column, numbers.Integral) and 0 <= int(column) < len(names):
        return int(column)
    raise ValueError(f"{role}_column must be the name or position of one column of {name}, {names}, not {column!r}")


def _bad_row(name: str, frame: Any, row: int, problem: str) -> ValueError:
    index = frame.index[row : row + 1].tolist()[0]
    return ValueError(f"{name}, row {row} (counted from 0; index {index!r}): {problem}")
