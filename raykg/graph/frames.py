"""pandas objects as Arrow tables of labels. pandas is optional, so it is never imported."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raykg.graph.vocabulary import as_text
from raykg.readers.interface import ROLES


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
        _refuse_gaps(name, frame, role, pa.array(values.isna()))
        table[role] = as_text(f"the {role} column of {name}", values, integers=True)
        _refuse_gaps(name, frame, role, pc.equal(table[role], ""))
    return pa.table(table)


def type_table(entity_types: Any) -> pa.Table:
    """A mapping or Series from entity label to type name, as the text columns `label` and `type`."""
    if isinstance(entity_types, Mapping):
        labels, types = list(entity_types), list(entity_types.values())
    elif hasattr(entity_types, "iloc") and entity_types.ndim == 1:
        labels, types = entity_types.index, entity_types
    else:
        raise TypeError(f"entity_types must be a mapping or a pandas Series, not {type(entity_types).__name__}")
    return pa.table(
        {
            "label": as_text("the keys of entity_types", labels, integers=True),
            "type": as_text("the values of entity_types", types, integers=True),
        }
    )


def _position(name: str, names: list[Hashable], role: str, column: Hashable) -> int:
    if names.count(column) == 1:
        return names.index(column)
    if column not in names and isinstance(column, numbers.Integral) and 0 <= int(column) < len(names):
        return int(column)
    raise ValueError(f"{role}_column must be the name or position of one column of {name}, {names}, not {column!r}")


def _refuse_gaps(name: str, frame: Any, role: str, is_gap: pa.Array) -> None:
    row = pc.index(is_gap, True).as_py()
    if row >= 0:
        index = frame.index[row : row + 1].tolist()[0]
        raise ValueError(f"{name}, row {row} (counted from 0; index {index!r}): the {role} is null or empty")
