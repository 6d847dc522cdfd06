"""Labels, and the ids that stand for them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Sequence, SupportsIndex, overload

import pyarrow as pa
import pyarrow.compute as pc

_LABELS_AT_A_TIME = 65_536
_LABELS_IN_REPR = 5


class Labels(Sequence[str]):
    """Labels by id. Reads like a list of str, but keeps one Arrow array in place of an object for each label."""

    def __init__(self, labels: Iterable[str], name: str = "labels") -> None:
        if isinstance(labels, (str, bytes, Mapping, Set)):
            raise TypeError(f"{name} must be a sequence of labels in order of id, not a {type(labels).__name__}")
        try:
            array = labels.to_arrow() if isinstance(labels, Labels) else pa.array(labels, pa.large_string())
        except (TypeError, pa.ArrowException) as error:
            raise TypeError(f"{name} must be a sequence of str: {error}") from None
        if array.null_count:
            raise ValueError(f"{name} has no label for id {pc.index(array.is_null(), True)}")
        self._array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    def to_arrow(self) -> pa.LargeStringArray:
        """The labels, without a copy."""
        return self._array

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, key: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, key: slice) -> list[str]: ...

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if isinstance(key, slice):
            return self._array.take(pa.array(range(len(self))[key], pa.int64())).to_pylist()
        position = operator.index(key)
        if not -len(self) <= position < len(self):
            raise IndexError(f"there is no id {position} among {len(self)} labels")
        return self._array[position].as_py()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _LABELS_AT_A_TIME):
            yield from self._array.slice(start, _LABELS_AT_A_TIME).to_pylist()

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The id of a label. This is a scan, as for a list; build a dict to look up many."""
        window = range(len(self))[start:stop]
        if isinstance(value, str) and window:
            found: int = pc.index(self._array.slice(window.start, len(window)), value).as_py()
            if found >= 0:
                return window.start + found
        raise ValueError(f"{value!r} is not among the labels")

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and pc.index(self._array, value).as_py() >= 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Labels):
            return bool(self._array.equals(other._array))
        if isinstance(other, list):
            return len(self) == len(other) and all(map(operator.eq, self, other))
        return NotImplemented

    def __repr__(self) -> str:
        rest = f", ... {len(self):,} in all" if len(self) > _LABELS_IN_REPR else ""
        return f"Labels([{', '.join(map(repr, self[:_LABELS_IN_REPR]))}{rest}])"
