"""The actors that hold a set's partitions, for one loader or several."""

from __future__ import annotations

import os
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable, Mapping, Tuple, Union

from raykg import checks
from raykg.graph.books import build_partition_book
from raykg.loading.plans.job import Job, Source
from raykg_actors.channels import Deployment, InlineDeployment

if TYPE_CHECKING:
    from raykg_actors.pool import ActorPool

ActorOptions = Union[Mapping[str, Any], Callable[[Tuple[int, ...]], Mapping[str, Any]]]


class PartitionPool:
    """Starts actors that each hold some of the shards of `triples`. Pass it to loaders as `pool`.

    It pickles to a small handle. Only the object that started the actors stops them: on `close()`, at the end of a
    `with`, on garbage collection or at exit.

    Args:
        triples: A `PartitionedTripleSet`, or `TableSamples`.
        num_actors: By default one for each shard, at most the cluster's CPUs. Fewer hold several shards each, and
            more are replicas that take turns. With 0 the work is done in each consumer, and Ray is not imported.
        actor_options: Passed to Ray's `.options()`: one dict for all actors, or a function from an actor's shards to
            its dict. By default actors spread over the nodes, and reserve memory but no CPU.
    """

    def __init__(
        self, triples: Source, num_actors: int | None = None, actor_options: ActorOptions | None = None
    ) -> None:
        if not hasattr(triples, "_partition"):
            raise TypeError(f"triples must be a PartitionedTripleSet or TableSamples, not {type(triples).__name__}")
        self._start(triples, range(triples._n_shard), num_actors, actor_options)

    @classmethod
    def _for_shards(
        cls, source: Source, shards: range, num_actors: int | None, actor_options: ActorOptions | None
    ) -> PartitionPool:
        """A pool for one rank, without the shards that it never asks for."""
        pool = cls.__new__(cls)
        pool._start(source, shards, num_actors, actor_options)
        return pool

    def _start(self, source: Source, shards: range, num_actors: int | None, options: ActorOptions | None) -> None:
        if num_actors is not None:
            num_actors = checks.integer("num_actors", num_actors)
        if options is not None and not isinstance(options, Mapping) and not callable(options):
            raise TypeError(
                "actor_options must be a dict of Ray's actor options, or a function from an actor's shards to one, "
                f"not {type(options).__name__}"
            )
        self._source: Source | None = source
        self._shards, self._closed = shards, False
        self._partitions = {shard: source._partition(shard) for shard in shards}
        self._actors: ActorPool | None = None
        self._stop: Callable[[], Any] | None = None
        if num_actors != 0:
            self._actors, self._partitions = _start_actors(shards, self._partitions, num_actors, options or {}), {}
            self._stop = on_release(self, self._actors.stop)

    @property
    def actors(self) -> list[Any]:
        """Ray's handles."""
        return [member.handle for member in self._actors.members] if self._actors else []

    def close(self) -> None:
        self._closed = True
        if self._stop:
            self._stop()

    def __enter__(self) -> PartitionPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_identity": self._identity, "_source": None, "_stop": None}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        assert self._source is not None, "a copy gets its identity when it is pickled"
        return self._source._identity

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the pool is closed")

    def _check_holds(self, source: Source, shards: range) -> None:
        self._check_open()
        if source is not self._source and source._identity != self._identity:
            raise ValueError("the pool holds other data than the sampler's; start a pool on the sampler's triples")
        if shards.start < self._shards.start or shards.stop > self._shards.stop:
            raise ValueError(f"the pool belongs to one rank and holds only shards {list(self._shards)}")

    def _deploy(self, job: Job) -> Deployment:
        if self._actors:
            return self._actors.deploy(job.plan, job.tables, job.extra)
        return InlineDeployment(job.plan, self._partitions, job.tables, job.extra)


def _start_actors(
    shards: range, partitions: Mapping[int, Any], num_actors: int | None, options: ActorOptions
) -> ActorPool:
    from raykg_actors.pool import ActorPool, check_options, cluster_cpus

    if isinstance(options, Mapping):
        check_options(options)  # before there is a Ray to wait for
    cpus = cluster_cpus()
    holdings = _deal(shards, num_actors or max(min(len(shards), cpus), 1))
    if isinstance(options, Mapping):
        return ActorPool(holdings, partitions, [options] * len(holdings))
    each = list(map(options, holdings))
    for held, chosen in zip(holdings, each):
        if not isinstance(chosen, Mapping):
            raise TypeError(f"actor_options must return a dict, and for shards {held} it returned {chosen!r}")
        check_options(chosen)
    return ActorPool(holdings, partitions, each)


def _deal(shards: range, num_actors: int) -> list[tuple[int, ...]]:
    """Each actor's shards."""
    if num_actors > len(shards):
        return [(shards[actor % len(shards)],) for actor in range(num_actors)]
    book = build_partition_book(len(shards), 0, num_actors)
    return [tuple(shards[place] for place in book.ids_on(actor)) for actor in range(num_actors)]


def on_release(owner: object, release: Callable[[], None]) -> Callable[[], Any]:
    """Runs `release` once: when called, when `owner` is collected, or at exit. A forked child never runs it."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: release() if os.getpid() == process else None)
