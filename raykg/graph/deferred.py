"""Stand-ins for data that only the process that needs it should load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from raykg import checks

if TYPE_CHECKING:
    from raykg.graph.partitioned import PartitionedTripleSet

T = TypeVar("T")


class Deferred(Generic[T]):
    """A call that is put off until `load_here`. Its arguments may be stand-ins too, also in lists and dicts.

    `nbytes` is the size of the result, where an actor reserves memory for it.
    """

    def __init__(self, function: Callable[..., T], *arguments: Any, nbytes: int = 0) -> None:
        self._function, self._arguments, self.nbytes = function, arguments, nbytes

    def load_here(self) -> T:
        return self._function(*map(opened, self._arguments))


MaybeDeferred = Union[T, Deferred[T]]


def opened(value: Any) -> Any:
    """`value`, with every stand-in in it loaded."""
    if isinstance(value, dict):
        return {key: opened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [opened(item) for item in value]
    return value.load_here() if isinstance(value, Deferred) else value


def when_loaded(function: Callable[..., T], *arguments: Any) -> MaybeDeferred[T]:
    """Calls `function` now if its arguments are all here, or else gives a stand-in for the call."""
    return Deferred(function, *arguments) if _has_stand_in(list(arguments)) else function(*arguments)


def _has_stand_in(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        return any(map(_has_stand_in, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Deferred)


@dataclass(frozen=True, eq=False)
class LazyRows:
    """An array with a row for each triple of a stored set. Samplers leave it on disk; NumPy and indexing load it all.

    `read(shard, kept)` gives the rows of the triples whose `kept` entity, HEAD or TAIL, is on that shard.
    """

    triples: PartitionedTripleSet
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.triples)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._whole.astype(dtype or self.dtype, copy=bool(copy))

    def __getitem__(self, key: Any) -> Any:
        return self._whole[key]

    def summarise(self, function: Callable[[NDArray[Any]], T]) -> list[T]:
        """A picklable function of each shard's rows, worked out wherever the set's work runs."""
        return self.triples._map_shards(partial(_read_mapped, function, self.read, kept=self.triples._row_side))

    @cached_property
    def _whole(self) -> NDArray[Any]:
        shards = range(self.triples._n_shard)
        return checks.frozen(np.concatenate([self.read(shard, self.triples._row_side) for shard in shards]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} of {self.triples!r}, on disk>"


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
