"""Arrays that stay in a store until the process that needs them gives them to NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.caching import cached_property
from raykg.graph.shards import ShardedTriples

T = TypeVar("T")


@dataclass(frozen=True)
class Unread:
    """An array that `read` gives when NumPy asks for it."""

    read: Callable[[], NDArray[Any]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(), dtype)


@dataclass(frozen=True, eq=False)
class LazyRows:
    """An array with a row for each triple of a stored set. Samplers leave it on disk; NumPy and indexing load it all.

    `read(shard, kept)` gives the rows of the triples whose `kept` entity, HEAD or TAIL, is on that shard.
    """

    triples: ShardedTriples
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array, without reading it."""
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.triples.counts.sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._whole.astype(dtype or self.dtype, copy=bool(copy))

    def __getitem__(self, key: Any) -> Any:
        return self._whole[key]

    def summarise(self, function: Callable[[NDArray[Any]], T]) -> list[T]:
        """A picklable function of each shard's rows, worked out wherever the set's work runs."""
        return self.triples.map(partial(_read_mapped, function, self.read, kept=self.triples.scoring_end))

    @cached_property
    def _whole(self) -> NDArray[Any]:
        shards = range(self.triples.n_shard)
        return checks.frozen(np.concatenate([self.read(shard, self.triples.scoring_end) for shard in shards]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)}, on disk>"


PerTriple = Union[NDArray[Any], LazyRows]


def map_rows(function: Callable[[NDArray[Any]], NDArray[Any]], values: PerTriple) -> PerTriple:
    """Applies a picklable function that works row by row. Lazy rows stay lazy."""
    if not isinstance(values, LazyRows):
        return function(values)
    example = function(np.empty((0, *values.row_shape), values.dtype))
    read = partial(_read_mapped, function, values.read)
    return LazyRows(values.triples, example.shape[1:], example.dtype, read)


def checked_rows(name: str, values: Any, shape: tuple[str, int | str], limit: int) -> PerTriple:
    """As `checks.ids`. The ids in lazy rows are checked when they are read."""
    return map_rows(partial(checks.ids, name, shape=shape, limit=limit), values)


def _read_mapped(function: Callable[[Any], T], read: Callable[[int, int], Any], shard: int, kept: int) -> T:
    return function(read(shard, kept))
