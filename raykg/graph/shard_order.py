"""Recognises a sharded table's rows where a table in order of id is expected. The shapes alone may well fit."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROWS_COMPARED = 64

# By the id of a live weight: a weak reference to it, the place of its first row among all shards' rows, some of its
# rows that are not in their entity's place, and those entities.
_weights: dict[int, tuple[weakref.ref[Any], int, NDArray[np.int64], NDArray[np.int64]]] = {}


def remember_weight(weight: Any, entities: NDArray[np.int32], first: int, n_entity: int) -> None:
    """Notes that a tensor holds a run of a sharding's rows, for as long as it lives.

    Args:
        weight: [row, dim]
        entities: [row]: the global id in each row. Those from `n_entity` up are padding.
        first: How many rows the shards before these have.
        n_entity: The number of entities.
    """
    places, key = np.arange(first, first + len(entities), dtype=np.int32), id(weight)
    displaced = np.flatnonzero((entities != places) & (entities < n_entity) & (places < n_entity))
    if len(displaced):
        rows = displaced[np.linspace(0, len(displaced) - 1, _ROWS_COMPARED).astype(np.int64)]
        reference = weakref.ref(weight, lambda _, forget=_weights.pop: forget(key, None))  # type: ignore[misc]
        _weights[key] = reference, first, rows, entities[rows].astype(np.int64)


def check_in_id_order(name: str, table: Any) -> None:
    """Raises a ValueError if a tensor or an array has the rows of a remembered weight in the order of their shards.

    Values are compared, so a copy on another device or in another dtype is recognised too.
    """
    for reference, first, rows, entities in list(_weights.values()):
        weight = reference()
        if weight is None or weight.is_meta or tuple(table.shape[1:]) != tuple(weight.shape[1:]):
            continue
        if len(table) > max(first + rows.max(), entities.max()):
            own = weight[rows, ...]
            if _are_close(table[first + rows, ...], own) and not _are_close(table[entities, ...], own):
                raise ValueError(
                    f"{name} has the rows of a ShardedEmbedding's weight, which are in the order of its shards and not "
                    "of their ids; give its gather_table()"
                )


def _are_close(rows: Any, others: Any) -> bool:
    """Equal but for the rounding of a 16-bit float."""
    ours, theirs = np.array(rows.tolist()), np.array(others.tolist())
    return bool(np.abs(ours - theirs).max() <= 2**-7 * np.abs(theirs).max())
