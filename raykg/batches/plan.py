"""A plan is all that a loader needs from a sampler: the data, a layout, and the stages that fill it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raykg.batches.stage import STAGE_ATTRIBUTES, Field, Layout, Stage, Work
from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg_actors.hosts import Rank, Run
from raykg_actors.ring import Output


class ShardSource(Protocol):
    """Data that actors hold one shard at a time."""

    @property
    def n_shard(self) -> int:
        """The number of partitions to hold."""

    @property
    def n_entity(self) -> int | None:
        """The graph's number of entities, or None if the data is no graph."""

    def partition(self, shard: int) -> Any:
        """What that shard's actor holds. It has `nbytes`."""

    def fingerprint(self) -> dict[str, Any]:
        """What a saved position, or a pool, knows the data by."""


class ConsumerCode(Protocol):
    """A user's own sampling code, which runs in the consumer and gives `Run.user_results`."""

    @property
    def step_bytes(self) -> int:
        """The size of what the code returns for one step."""

    def __call__(self, run: Run) -> Mapping[str, Array]: ...


@dataclass(frozen=True, eq=False)
class Plan:
    """How to make a sampler's batches: the `stages` run in order, and write where the `layout` says."""

    layout: Layout
    stages: Sequence[Stage]
    source: ShardSource | None
    """None if every stage brings its own data, so that any actor can make a whole batch."""
    n_entity: int | None
    """Of the graph, if the batches come from one."""
    settings: Callable[[], dict[str, Any]]
    """The part of the fingerprint that belongs to no stage."""
    advice: Callable[[], str]
    """How to make a step smaller."""
    wanted: tuple[str, ...] | None = None
    """The fields that the user has asked for. None is all of them."""
    user_code: ConsumerCode | None = None
    check_unchanged: Callable[[], None] | None = None
    """Called before each epoch, to raise an error if the user has changed something that the plan has fixed."""
    is_built_in: bool = True
    """False if a stage runs a user's code, which may hang or crash, and so is kept to the actors if there are any."""

    def __post_init__(self) -> None:
        self._hashed_stages  # noqa: B018 (before any stage has run, and perhaps cached something in an attribute)

    @cached_property
    def _hashed_stages(self) -> dict[int, dict[str, Any]]:
        """By their ids, the fingerprints of the stages that have the default one."""
        hashed = [stage for stage in self.stages if type(stage).fingerprint is Stage.fingerprint]
        return {id(stage): stage.fingerprint(self.source) for stage in hashed}

    @cached_property
    def _offered(self) -> dict[str, Field]:
        offered: dict[str, Field] = {}
        for stage in self.stages:
            for name, field in stage.fields(self.layout).items():
                if name in offered:
                    raise ValueError(f"these batches would have two fields named {name!r}; rename the column or mask")
                offered[name] = field
        return offered

    @cached_property
    def shown(self) -> dict[str, Field]:
        """The fields that the trainer gets."""
        visible = [name for name, field in self._offered.items() if not field.is_hidden]
        for name in self.wanted or ():
            if name not in visible:
                raise ValueError(f"fields has {name!r}, but these batches have only {', '.join(visible)}")
        return {name: self._offered[name] for name in self.wanted or visible}

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields that are made: those shown, those hidden, and those that their stages read."""
        needed = {name for name, field in self._offered.items() if name in self.shown or field.is_hidden}
        for stage in reversed(self.stages):
            if needed & stage.fields(self.layout).keys():
                needed.update(stage.reads)
        made = {name: field for name, field in self._offered.items() if name in needed}
        return {**made, **self.layout.own_fields(made)}

    @cached_property
    def _running(self) -> list[Stage]:
        return [stage for stage in self.stages if self.fields.keys() & stage.fields(self.layout).keys()]

    @property
    def needs_every_shard(self) -> bool:
        """Whether a rank needs the workers of other ranks' shards too."""
        return any(stage.needs_every_shard(self.layout) for stage in self._running)

    @property
    def portable_fields(self) -> list[str]:
        """The fields that can be made without a partition."""
        return [name for stage in self._portable for name in stage.fields(self.layout) if name in self.fields]

    @cached_property
    def _portable(self) -> list[Stage]:
        read = {name for stage in self._running for name in stage.reads}
        return [
            each
            for each in self._running
            if each.is_portable(self.layout) and read.isdisjoint(each.fields(self.layout))
        ]

    def cost(self) -> tuple[int, int]:
        """The stages' bytes: for each triple in its actor, and on each node for tables with a row for each entity."""
        per_triple, tables = zip(*(stage.cost(self.layout) for stage in self._running))
        sizes = {id(each): each.nbytes for its in tables for each in its if each.size >= (self.n_entity or 1)}
        return sum(per_triple), sum(sizes.values())

    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides the batches, as JSON, for a saved position to be checked against."""
        parts = [self.source.fingerprint() if self.source else {}, self.settings()]
        parts += [self._hashed_stages.get(id(stage)) or stage.fingerprint(self.source) for stage in self.stages]
        merged: dict[str, Any] = {}
        for part in parts:
            for name, value in part.items():
                if name == STAGE_ATTRIBUTES:
                    value = merged.pop(name, "") + value
                if merged.get(name) not in (None, value):  # None stands for a stage that the plan may not have
                    raise ValueError(f"the fingerprint already has the key {name!r}; rename it in your stage")
                merged[name] = value
        return merged

    def worker(self, shard: int, portable_only: bool = False) -> ShardWorker:
        """What a host needs to make that shard's part of every batch."""
        layout = self.layout
        stages = [
            _ShardStage(stage.for_shard(layout, self.source, shard), tuple(stage.fields(layout)), everywhere)
            for stage in (self._portable if portable_only else self._running)
            for everywhere in [stage.needs_every_shard(layout)]
        ]
        return ShardWorker(layout, self.fields, shard, stages)


def steps_at_a_time(step_bytes: int) -> int:
    """How many steps of that size to make at once: enough to hide Python, and few enough to stay in the cache."""
    return max(min(max(16 * step_bytes, 1 << 20), 8 << 20) // max(step_bytes, 1), 1)


class _ShardStage(NamedTuple):
    stage: Stage
    names: tuple[str, ...]
    serves_every_rank: bool


@dataclass(frozen=True, eq=False)
class ShardWorker:
    """Runs a plan's stages, in order, for one shard."""

    layout: Layout
    fields: Mapping[str, Field]
    shard: int
    stages: Sequence[_ShardStage]
    partition: Any = None

    def open(self, partition: Any) -> ShardWorker:
        """Returns a copy with every stage opened on the shard's partition."""
        stages = [each._replace(stage=each.stage.open(self.layout, partition)) for each in self.stages]
        return dataclasses.replace(self, stages=stages, partition=partition)

    def fill(self, out: Output, run: Run, rank: Rank) -> None:
        """Writes this shard's part of a run for `rank`, with those stages whose fields `out` has."""
        is_own = self.shard in self.layout.shards(rank)
        stages = [
            stage
            for stage, names, serves_every_rank in self.stages
            if (is_own or serves_every_rank) and any(name in out for name in names)
        ]
        for work in self.layout.divide(Work(self.layout, self.fields, self.shard, self.partition, out, run, rank)):
            for stage in stages:
                stage.fill(work)
