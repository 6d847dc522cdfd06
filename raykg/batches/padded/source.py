"""What a `PaddedBatchSampler` needs from a source of samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from raykg.batches.padded.padding import Sheet
from raykg.kernels.kernel import Array


class Column(NamedTuple):
    """A field of a source."""

    dtype: str
    group: int | None = None
    """Which of a sample's lengths it has; None for a scalar."""
    is_mask: bool = False
    """A mask follows from the lengths, so the source does not write it."""


class Writer(Protocol):
    def write(self, sheet: Sheet) -> None: ...


class SampleSource(ABC):
    """A new source says what its fields and lengths are, and makes a writer for each shard."""

    _source: Any
    """The data that the pool holds."""
    _columns: dict[str, Column]
    _make_writer: Callable[[Any, Mapping[str, Array], Any], Writer]
    """Called in the actor, with a shard's partition, `_tables` and `_extra(shard)`. It must pickle small."""
    _tables: Mapping[str, Array] = {}

    @property
    @abstractmethod
    def _lengths(self) -> list[Array]:
        """For each shard, [group, sample]. They may depend on no draw, since every actor reads them for all shards."""

    @abstractmethod
    def _describe(self, shard: int, row: int) -> str:
        """A sample, as an error should name it."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What decides the samples besides `_source`, as JSON."""

    def _extra(self, shard: int) -> Any:
        return None

    def _check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        """Refuses a `max_length` that is below the longest sample's length, if such a cut would do harm."""
