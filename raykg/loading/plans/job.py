"""What a loader needs from a sampler, whatever its batches hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from raykg.graph.sharding import Sharding
from raykg.kernels.kernel import Array
from raykg_actors.plans import Plan, Run
from raykg_actors.slots import Field

# A field that no trainer sees: int64 [1, shard, counter], what one step adds to `Loader.stats()`.
TALLY = "_tally"


class StepPlan(Plan, Protocol):
    """A plan, with what its consumer must know about the result."""

    @property
    def n_steps(self) -> int: ...

    @property
    def n_shard(self) -> int: ...

    @property
    def batches_per_step(self) -> int: ...

    @property
    def local_sampling(self) -> bool: ...

    @property
    def sharding_digest(self) -> str | None: ...

    @property
    def kind(self) -> str:
        """A word for these batches, to tag metrics with."""

    @property
    def counters(self) -> tuple[str, ...]: ...

    def fields(self, shards: range) -> dict[str, Field]:
        """A step in a slot, for a consumer of `shards`."""

    def writers(self, shards: range) -> range:
        """The shards whose workers that consumer needs."""

    def split(self, arrays: dict[str, Array], n_steps: int) -> dict[str, Iterable[Array]]:
        """A filled slot as the trainer gets it: for each field, one view a step."""

    def report(self, counted: dict[str, int]) -> dict[str, Any]:
        """The counters' totals, as `Loader.stats()` gives them."""


class Job(NamedTuple):
    plan: StepPlan
    tables: Mapping[str, Array]
    extra: Callable[[int], Any]
    """The data that only one shard's worker needs."""
    user_code: Callable[[Run], Mapping[str, Array]] | None = None
    """Runs in the consumer, and gives `Run.given`."""


class Source(Protocol):
    """Data that a pool can hold."""

    @property
    def _n_shard(self) -> int: ...

    @property
    def _identity(self) -> dict[str, Any]: ...

    def _partition(self, shard: int) -> Any: ...


class StepSampler(Protocol):
    @property
    def _source(self) -> Source: ...

    def _job(self, layout: str, fields: tuple[str, ...] | None) -> Job: ...

    def _shrinking_advice(self) -> str:
        """What makes a step as large as it is."""

    def _identity(self) -> dict[str, Any]:
        """Everything that decides the batches, as JSON, for a saved position to be checked against."""


def select_fields(offered: Iterable[str], wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    offered = tuple(offered)
    for name in wanted or ():
        if name not in offered:
            raise ValueError(f"fields has {name!r}, but these batches have only {', '.join(offered)}")
    return wanted or offered


def sharding_tables(sharding: Sharding) -> dict[str, Array]:
    return {
        "entities": sharding.shard_and_idx_to_entity,
        "shard_of": sharding.entity_to_shard,
        "index_of": sharding.entity_to_idx,
    }
