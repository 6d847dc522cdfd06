"""The actors that make batches, for one loader or several."""

from __future__ import annotations

import atexit
import os
import weakref
from typing import Any, Callable, Mapping, SupportsIndex, Tuple, Union

from raykg import checks
from raykg.batches.plan import Plan, ShardSource
from raykg.caching import cached_property
from raykg.local_ray import ensure_ray
from raykg.store.store import open_graph
from raykg_actors.forks import ray_was_inherited
from raykg_actors.hosts import IN_PROCESS, Assignment, Hosts

ActorOptions = Union[Mapping[str, Any], Callable[[Tuple[int, ...]], Mapping[str, Any]]]


class PartitionPool:
    """Starts actors for loaders to share. Pass it to each of them as `pool`.

    It pickles to a small handle. Only the object that started the actors stops them: on `close()`, at the end of a
    `with`, on garbage collection or at exit. A process forked from one that uses Ray cannot reach actors, so there each
    consumer does its own work.

    Args:
        triples: A `PartitionedTripleSet` or `TableSamples`, of which each actor then holds some shards. Or a whole
            graph (a `KGDataset`, a `Store` or the path of either), and then the actors serve any loader of that graph.
        num_actors: By default one for each shard, or four for a whole graph, and at most the cluster's CPUs. Fewer
            hold several shards each, and more take turns. With 0 each consumer does its own work, without Ray.
        actor_options: Passed to Ray's `.options()`: one dict for all actors, or a function from an actor's shards to
            its dict. For a whole graph the function gets `(actor number,)`. By default actors reserve memory but no
            CPU, and spread over the nodes or, for a whole graph, prefer this one.
        shards: Hold only this range of the shards, as one rank's own pool does.
    """

    def __init__(
        self,
        triples: Any,
        num_actors: int | None = None,
        actor_options: ActorOptions | None = None,
        *,
        shards: range | None = None,
    ) -> None:
        if num_actors is not None:
            num_actors = checks.integer("num_actors", num_actors)
        if actor_options is not None and not isinstance(actor_options, Mapping) and not callable(actor_options):
            raise TypeError(
                "actor_options must be a dict of Ray's actor options, or a function from an actor's shards to one, "
                f"not {type(actor_options).__name__}"
            )
        self._source, self._n_entity = _source_of(triples)
        self._shards = (shards or range(self._source.n_shard)) if self._source else None
        self._closed, self._process = False, os.getpid()
        partitions = {shard: self._source.partition(shard) for shard in self._shards or () if self._source}
        self._hosts = IN_PROCESS
        self._stop: Release | None = None
        if num_actors != 0 and not ray_was_inherited():
            ensure_ray(check=lambda: _check_options(actor_options))
            from raykg_actors.pool import ActorHosts

            sizes = {shard: partition.nbytes for shard, partition in partitions.items()}
            self._hosts = hosts = ActorHosts(sizes, num_actors, actor_options or {})
            self._stop = Release(self, hosts.stop)
        self._partitions = {shard: self._hosts.put(partition) for shard, partition in partitions.items()}

    @property
    def hosts(self) -> Hosts:
        """Where this process has its batches made. A forked child, which cannot use Ray, makes its own."""
        return self._hosts if self._process == os.getpid() else IN_PROCESS

    @property
    def actors(self) -> list[Any]:
        """Ray's handles of the actors."""
        return [member.handle for member in self.hosts.members]

    def close(self, wait: bool = True) -> None:
        """Stops the actors, if this object started them. Without `wait`, it returns before they have stopped."""
        self._closed = True
        if self._stop:
            self._stop(wait)

    def check_open(self) -> None:
        """Raises a ValueError if the pool is closed."""
        if self._closed:
            raise ValueError("the pool is closed")

    def assign(self, plan: Plan, writers: range) -> Assignment:
        """Sends a loader's plan to the hosts. `writers` are the shards that the loader will ask for."""
        self.check_open()
        self._check_holds(plan, writers)
        hosts, shards, partitions = self.hosts, self._shards or writers, self._partitions
        if plan.source is None:
            partitions = {}
        elif not partitions or hosts.members is not self._hosts.members:  # a whole graph's pool, or a forked child
            partitions = {shard: hosts.put(plan.source.partition(shard)) for shard in shards}
        return hosts.assign(plan, writers, shards, partitions)

    def _check_holds(self, plan: Plan, writers: range) -> None:
        if plan.source is None or self._shards is None:
            holds = plan.n_entity == self._n_entity
        else:
            holds = plan.source is self._source or plan.source.fingerprint() == self._fingerprint
        if not holds:
            raise ValueError("the pool holds other data than the sampler's; start a pool on the sampler's triples")
        if plan.source and self._shards and (writers.start < self._shards.start or writers.stop > self._shards.stop):
            raise ValueError(f"the pool belongs to one rank and holds only shards {list(self._shards)}")

    @cached_property
    def _fingerprint(self) -> dict[str, Any] | None:
        return self._source.fingerprint() if self._source else None

    def __enter__(self) -> PartitionPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.hosts.reduce_for_spawning(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fingerprint": self._fingerprint, "_source": None, "_stop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=-1 if ray_was_inherited() else os.getpid())

    def __repr__(self) -> str:
        held = "a whole graph" if self._shards is None else f"{len(self._shards)} shards"
        return f"<PartitionPool of {len(self.actors)} actors for {held}{', closed' * self._closed}>"


def _source_of(triples: Any) -> tuple[ShardSource | None, int | None]:
    """The shards to hold, or None for a whole graph; and the number of entities."""
    if isinstance(triples, Plan):
        return triples.source, triples.n_entity
    source = getattr(triples, "by_shard", triples)
    if callable(getattr(source, "partition", None)) and callable(getattr(source, "fingerprint", None)):
        return source, source.n_entity
    try:
        return None, open_graph(triples).n_entity
    except TypeError:
        raise TypeError(
            f"triples must be a PartitionedTripleSet or TableSamples, or a whole graph, not {type(triples).__name__}"
        ) from None


def _check_options(options: ActorOptions | None) -> None:
    from raykg_actors.pool import check_options

    check_options(options if isinstance(options, Mapping) else {})


class Release:
    """Calls `release(wait)` when this is called, when `owner` is collected, or at exit. A forked child never does.

    `wait` is false under garbage collection, which can happen on any thread, even one that Ray needs for its answer.
    """

    def __init__(self, owner: object, release: Callable[[bool], None]) -> None:
        self._release, self._process = release, os.getpid()
        self._finalizer = weakref.finalize(owner, self._run, False)
        self._finalizer.atexit = False
        # Registered anew, so that it runs before the handler by which Ray, started earlier, shuts down.
        atexit.unregister(_release_all)
        atexit.register(_release_all)
        _PENDING.add(self)

    def __call__(self, wait: bool = True) -> None:
        if self._finalizer.detach():
            self._run(wait)

    def _run(self, wait: bool) -> None:
        if os.getpid() == self._process:
            self._release(wait)


_PENDING: weakref.WeakSet[Release] = weakref.WeakSet()


def _release_all() -> None:
    for release in list(_PENDING):
        release()
