"""What a `PaddedBatchSampler` needs from a source of samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from raykg.batches.padded.layout import PaddedLayout, PaddedStage
from raykg.batches.stage import Field
from raykg.kernels.kernel import Array


class SampleSource(PaddedStage, ABC):
    """The stage that writes the samples' own fields. It can also tell, beforehand, how long each sample is.

    Attributes:
        by_shard: The data that the actors hold.
        dtypes: For each field.
        groups: For each field of lists, which of a sample's lengths it has.
        fixed_widths: For each group of vectors, their size, which no setting changes.
    """

    by_shard: Any
    dtypes: dict[str, str]
    groups: dict[str, int]
    fixed_widths: Mapping[int, int] = MappingProxyType({})

    def fields(self, layout: PaddedLayout) -> dict[str, Field]:
        return {name: layout.per_sample(name, dtype) for name, dtype in self.dtypes.items()}

    @property
    @abstractmethod
    def lengths(self) -> list[Array]:
        """For each shard, [group, sample]. They may depend on no draw, since every actor reads them for all shards."""

    @abstractmethod
    def describe(self, shard: int, row: int) -> str:
        """Names a sample for an error message."""

    def check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        """Refuses a `max_length` that is below the longest sample's length, if such a cut would do harm."""
