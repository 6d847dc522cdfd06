"""What an actor is asked to do, without knowing what the batches mean.

A *plan* is small and picklable. For each shard it makes a *worker*, which writes that shard's share of any *run* of
steps. Workers keep no cursor: what they write depends on their arguments alone, so any call may be repeated anywhere.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from raykg_actors.slots import Output


class Run(NamedTuple):
    """Consecutive steps of one epoch."""

    epoch: int
    step: int
    n_steps: int
    shuffle: bool
    given: Mapping[str, NDArray[Any]] = {}
    """What the consumer worked out for these steps by running its user's code."""


class Worker(Protocol):
    def fill(self, out: Output, run: Run, shards: range) -> None:
        """Writes this shard's share of the batches that a consumer of `shards` gets."""


class Plan(Protocol):
    def worker(self, shard: int, partition: Any, tables: Mapping[str, NDArray[Any]], extra: Any) -> Worker:
        """`tables` are large read-only arrays that all shards share, and `extra` is for this shard alone."""


def loaded(data: Any) -> Any:
    """A partition, table or extra may be a small stand-in, whose `load_here()` opens it in the worker's process."""
    return data.load_here() if hasattr(data, "load_here") else data
