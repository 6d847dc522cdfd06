"""Checks on the ids that an input brings, and the pieces that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.checks import MAX_ID
from raykg.readers.interface import (
    BATCH_ROWS,
    ROLES,
    Ids,
    Piece,
    RowError,
    Skipped,
    blame_rows,
    blaming,
    content_error,
    shorten,
)
from raykg.readers.options import FileOptions
from raykg.readers.selection import MARKS, Selection, numbered, select
from raykg.readers.tables import RowPiece, as_extra, as_mark

Limits = Sequence[int]


def limits(ids: Ids) -> Limits:
    """The exclusive upper limits of the head, relation and tail ids."""
    return tuple(MAX_ID if count is None else count for count in (ids.n_entity, ids.n_relation, ids.n_entity))


def check_count(count: Any, what: str) -> int:
    """Returns a number of `what` that a file states, once it is seen to be possible."""
    if type(count) is not int or not 0 < count <= MAX_ID:
        raise ValueError(f"the number of {what} must be from 1 to {MAX_ID}, not {count!r}")
    return count


def checked_ids(what: str, ids: NDArray[Any], ends: Any, blame: RowError) -> NDArray[np.int32]:
    """Integer [row] or [row, candidate] as int32. `ends` is what they must stay below: one number, or one a row."""
    if ids.size and ids.dtype.kind not in "iu":
        raise blame(f"the {what} must be an integer id, not {ids.dtype}", 0)
    own = np.array(ids, order="C")
    if own.min(initial=0) >= 0 and own.max(initial=0) < np.min(ends, initial=MAX_ID):
        return own.astype(np.int32, copy=False)
    ends = np.broadcast_to(ends, len(ids))
    outside = (ids < 0) | (ends <= ids.T).T
    if outside.any():
        place = np.unravel_index(outside.argmax(), ids.shape)
        raise blame(f"the {what} is {ids[place]}, but ids run from 0 to {ends[place[0]] - 1}", int(place[0]))
    return ids.astype(np.int32)


def id_table(columns: Sequence[NDArray[Any]], ends: Limits, blame: RowError) -> pa.Table:
    """Heads, relations and tails, each integer [row], as a table of int32."""
    return pa.table([checked_ids(role, ids, end, blame) for role, ids, end in zip(ROLES, columns, ends)], ROLES)


def labels_by_id(ids: NDArray[Any], labels: pa.ChunkedArray, blame: RowError) -> pa.LargeStringArray:
    """Puts labels in order of id. Each id from 0 to below their number must be there once."""
    order = np.argsort(checked_ids("id", ids, len(ids), blame), kind="stable")
    repeats = order[1:][np.diff(ids[order]) == 0]
    if len(repeats):
        raise blame(f"the id {ids[repeats.min()]} already has a label", int(repeats.min()))
    return labels.take(order).combine_chunks()


def are_integers(table: pa.Table, roles: Sequence[str] = ROLES) -> bool:
    """Whether all the labels in these columns are written as an id would be."""
    return all(pc.all(pc.match_substring_regex(table[role], r"^(0|[1-9]\d{0,9})$")).as_py() for role in roles)


def select_ids(name: str, n_column: int, options: FileOptions) -> Selection:
    """The selection for an integer array."""
    if n_column != 3 and not (options.columns or options.implies_order):
        raise content_error(name, f"expected 3 columns, found {n_column}. {options.pass_columns}")
    with blaming(name):
        return select(numbered(n_column), replace(options, integers="ids"))


@dataclass(frozen=True, eq=False)
class IdRows(RowPiece):
    """Some `rows` of an integer array. `load` gives all the columns of a run of them."""

    has_ids = True

    limits: Limits
    rows: range
    load: Callable[[range], Sequence[NDArray[Any]]]

    def _traced_rows(self) -> Iterator[tuple[pa.Table, RowError]]:
        for start in range(0, len(self.rows), BATCH_ROWS):
            rows = self.rows[start : start + BATCH_ROWS]
            columns, blame, table = self.load(rows), blame_rows(self.name, rows.start), {}
            for name, at in self.selection.positions.items():
                if name in ROLES:
                    table[name] = checked_ids(name, columns[at], self.limits[ROLES.index(name)], blame)
                else:
                    table[name] = as_mark(columns[at]) if name in MARKS else as_extra(name, columns[at])
            yield pa.table(table), blame

    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        return (table for table, _ in self._traced_rows())


@dataclass(frozen=True)
class LabelsAsIds(Piece):
    """The triples of `source`, whose labels are the digits of ids."""

    has_ids = True

    source: Piece
    limits: Limits

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for batch in self.source.batches(skipped):
            ids = [self._ids(role, batch[role].cast(pa.large_string()), end) for role, end in zip(ROLES, self.limits)]
            yield pa.table([*ids, *batch.columns[3:]], batch.schema.names)

    def _ids(self, role: str, labels: pa.Array, end: int) -> pa.Array:
        is_id = pc.and_(pc.ascii_is_decimal(labels), pc.less_equal(pc.binary_length(labels), 18))
        if not is_id.false_count:
            ids = labels.cast(pa.int64())
            is_id = pc.less(ids, end)
        if is_id.false_count:
            label = labels[pc.index(is_id, False).as_py()].as_py()
            problem = f"the {role} is {shorten(label)}, but ids run from 0 to {end - 1}"
            raise self.source.error_about(role, label, problem)
        return ids.cast(pa.int32())
