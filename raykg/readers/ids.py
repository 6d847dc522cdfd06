"""Checks on the ids that a format brings."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.checks import MAX_ID
from raykg.readers.interface import ROLES, Ids
from raykg.readers.messages import Blame

Limits = Sequence[int]


def limits(ids: Ids) -> Limits:
    """The exclusive upper limits of the head, relation and tail ids."""
    return tuple(MAX_ID if count is None else count for count in (ids.n_entity, ids.n_relation, ids.n_entity))


def check_count(count: Any, what: str) -> int:
    if type(count) is not int or not 0 < count <= MAX_ID:
        raise ValueError(f"the number of {what} must be from 1 to {MAX_ID}, not {count!r}")
    return count


def checked_ids(what: str, ids: NDArray[Any], ends: Any, blame: Blame) -> NDArray[np.int32]:
    """Integer [row] or [row, candidate] as int32. `ends` is what they must stay below: one number, or one a row."""
    if ids.size and ids.dtype.kind not in "iu":
        raise blame(f"the {what} must be an integer id, not {ids.dtype}", 0)
    ends = np.broadcast_to(ends, len(ids))
    outside = (ids < 0) | (ends <= ids.T).T
    if outside.any():
        place = np.unravel_index(outside.argmax(), ids.shape)
        raise blame(f"the {what} is {ids[place]}, but ids run from 0 to {ends[place[0]] - 1}", int(place[0]))
    return ids.astype(np.int32)


def id_table(columns: Sequence[NDArray[Any]], ends: Limits, blame: Blame) -> pa.Table:
    """Heads, relations and tails, each integer [row], as a table of int32."""
    return pa.table([checked_ids(role, ids, end, blame) for role, ids, end in zip(ROLES, columns, ends)], ROLES)


def labels_by_id(ids: NDArray[Any], labels: pa.ChunkedArray, blame: Blame) -> pa.LargeStringArray:
    """Puts labels in order of id. Each id from 0 to below their number must be there once."""
    order = np.argsort(checked_ids("id", ids, len(ids), blame), kind="stable")
    repeats = order[1:][np.diff(ids[order]) == 0]
    if len(repeats):
        raise blame(f"the id {ids[repeats.min()]} already has a label", int(repeats.min()))
    return labels.take(order).combine_chunks()
