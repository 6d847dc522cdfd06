"""Arrays with a row for each triple, and how one shard's share of them reaches its actor."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from raykg.caching import cached_property
from raykg.graph.shards import ShardedTriples
from raykg.kernels.kernel import Array


def with_filler(array: Array, value: int) -> Array:
    """`array` with one more row, which is what NO_TRIPLE looks up."""
    return np.concatenate([array, np.full((1, *array.shape[1:]), value, array.dtype)])


class TripleValues:
    """One or more `columns`, each [triple, ...]. Those in a store are read by the process that first looks them up."""

    def __init__(self, columns: Sequence[Any], filler: int = 0) -> None:
        self.columns, self._filler = columns, filler
        # The stages of one worker share their values.
        self._shares: weakref.WeakValueDictionary[tuple[int, int], TripleValues] = weakref.WeakValueDictionary()

    def around(self, triples: ShardedTriples, shard: int, kept: int) -> TripleValues:
        """The values of the triples whose `kept` entity is on that shard."""
        share = self._shares.get((shard, kept))
        if share is None:
            columns = [triples.values_around(column, shard, kept) for column in self.columns]
            share = self._shares[shard, kept] = TripleValues(columns, self._filler)
        return share

    def take(self, rows: Array, columns: Array | int = 0) -> Array:
        """The value of each of `rows`, in the matching one of `columns`."""
        return np.asarray(self.table.take(rows.astype(np.int64) * len(self.columns) + columns, axis=0))

    @cached_property
    def table(self) -> Array:
        """[triple * column, ...], so that a triple's values share a cache line."""
        table = with_filler(np.stack([np.asarray(column) for column in self.columns], axis=1), self._filler)
        return table.reshape(-1, *table.shape[2:])

    def __reduce__(self) -> tuple[Any, ...]:
        if all(isinstance(column, np.ndarray) for column in self.columns):
            return _with_table, (self.table, len(self.columns))  # which an actor maps, and need not copy
        return TripleValues, (self.columns, self._filler)


def _with_table(table: Array, n_columns: int) -> TripleValues:
    values = TripleValues([table[column:-n_columns:n_columns] for column in range(n_columns)])
    vars(values)["table"] = table
    return values
