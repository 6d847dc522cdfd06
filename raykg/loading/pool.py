"""The actors that make batches, for one loader or several."""

from __future__ import annotations

import atexit
import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Callable, Mapping, SupportsIndex, Tuple, Union

from raykg import checks
from raykg.batches.plan import Plan, ShardSource
from raykg.caching import cached_property
from raykg.ids.books import build_partition_book
from raykg.local_ray import ensure_ray
from raykg.store.store import open_graph
from raykg_actors.channels import Deployment, LocalDeployment
from raykg_actors.forks import ray_was_inherited
from raykg_actors.plans import Assignment

if TYPE_CHECKING:
    from raykg_actors.pool import ActorPool


ActorOptions = Union[Mapping[str, Any], Callable[[Tuple[int, ...]], Mapping[str, Any]]]

_ACTORS_FOR_A_GRAPH = 4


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
        self._partitions = {shard: self._source.partition(shard) for shard in self._shards or () if self._source}
        self._actors: ActorPool | None = None
        self._stop: Release | None = None
        if num_actors != 0 and not ray_was_inherited():
            self._actors = _start_actors(self._shards, self._partitions, num_actors, actor_options or {})
            self._stop = Release(self, self._actors.stop)
            self._partitions = self._actors.store(self._partitions)

    @property
    def actors(self) -> list[Any]:
        """Ray's handles of the actors."""
        return [member.handle for member in self._actors.members] if self._actors and not self.is_inherited else []

    @property
    def is_inherited(self) -> bool:
        """Whether it has actors that this process cannot reach, since Ray's connection does not survive a fork."""
        return self._actors is not None and self._process != os.getpid()

    def close(self, wait: bool = True) -> None:
        """Stops the actors, if this object started them. Without `wait`, it returns before they have stopped."""
        self._closed = True
        if self._stop:
            self._stop(wait)

    def check_open(self) -> None:
        """Raises a ValueError if the pool is closed."""
        if self._closed:
            raise ValueError("the pool is closed")

    def deploy(self, plan: Plan, writers: range) -> Deployment:
        """Sends a loader's plan to the actors. `writers` are the shards that the loader will ask for."""
        self.check_open()
        self._check_holds(plan, writers)
        actors = None if self.is_inherited else self._actors
        shards, partitions = self._shards or writers, self._partitions
        if plan.source is None:
            shards, partitions = writers, {}
        elif self._shards is None or self.is_inherited:
            partitions = {shard: plan.source.partition(shard) for shard in shards}
            partitions = actors.store(partitions) if actors else partitions
        workers = ((shard, plan.worker(shard)) for shard in shards if shard in writers)
        if actors is None:
            return LocalDeployment(Assignment("", dict(workers), partitions))

        from raykg_actors.nearby import PortableWork
        from raykg_actors.pool import ActorDeployment

        assignment = actors.assign(workers, partitions)
        if plan.source is None and not actors.is_placed:
            portable = PortableWork(assignment, list(plan.fields))
        else:
            fields = plan.portable_fields
            parts = ((shard, plan.worker(shard, portable_only=True)) for shard in writers if fields)
            portable = PortableWork(actors.assign(parts, {}), fields)
        holdings = _deal(shards, len(actors.members)) if plan.source else None
        return ActorDeployment(actors.members, holdings, assignment, portable)

    def pack(self, value: Any) -> Any:
        """Returns a stand-in for `value` that pickles small, if there are actors, by way of Ray's object store."""
        return self._actors.packer.put(value) if self._actors and not self.is_inherited else value

    def unpack(self, packed: Any) -> Any:
        """Returns the value that `pack` was given."""
        return self._actors.packer.fetch(packed) if self._actors and not self.is_inherited else packed

    def for_spawned_process(self, owner: Any) -> tuple[Any, ...] | None:
        """How `owner`, which uses this pool, pickles for a process that is being spawned and must join Ray for it."""
        if get_spawning_popen() is None or self._actors is None or self.is_inherited or self._closed:
            return None

        from raykg_actors.parcels import ForSpawnedProcess

        return _blank, (type(owner),), ForSpawnedProcess(self._actors.members[0], owner.__getstate__)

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
        return self.for_spawned_process(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        # This comes first, since Ray cannot unpickle the handles of another Ray's actors, and does not say why.
        check = {"_same_ray": _SameRay(self._actors.origin)} if self._actors else {}
        return {**check, **vars(self), "_fingerprint": self._fingerprint, "_source": None, "_stop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=-1 if ray_was_inherited() else os.getpid())

    def __repr__(self) -> str:
        held = "a whole graph" if self._shards is None else f"{len(self._shards)} shards"
        return f"<PartitionPool of {len(self.actors)} actors for {held}{', closed' * self._closed}>"


class _SameRay:
    """Unpickling it raises an error, unless the process is connected to the Ray that has `node`."""

    def __init__(self, node: str) -> None:
        self._node = node

    def __setstate__(self, state: dict[str, str]) -> None:
        from raykg_actors.pool import is_connected_to

        self._node = state["_node"]
        if not ray_was_inherited() and not is_connected_to(self._node):  # a forked child gets its error at first use
            raise RuntimeError(
                "this loader or pool is a handle to actors in a Ray that this process is not connected to. Join that "
                "Ray with ray.init() before unpickling it, or make a new Loader and give it the old one's state_dict()"
            )


def _blank(cls: type) -> object:
    return object.__new__(cls)


def _source_of(triples: Any) -> tuple[ShardSource | None, int | None]:
    """The shards to hold, or None for a whole graph; and the number of entities."""
    source = getattr(triples, "by_shard", triples)
    if callable(getattr(source, "partition", None)) and callable(getattr(source, "fingerprint", None)):
        return source, source.n_entity
    try:
        return None, open_graph(triples).n_entity
    except TypeError:
        raise TypeError(
            f"triples must be a PartitionedTripleSet or TableSamples, or a whole graph, not {type(triples).__name__}"
        ) from None


def _start_actors(
    shards: range | None, partitions: Mapping[int, Any], num_actors: int | None, options: ActorOptions
) -> ActorPool:
    ensure_ray(check=lambda: _check_options(options if isinstance(options, Mapping) else {}))
    from raykg_actors.pool import ActorPool, cluster_cpus

    cpus = cluster_cpus()
    num_actors = num_actors or max(min(len(shards) if shards else _ACTORS_FOR_A_GRAPH, cpus), 1)
    holdings = _deal(shards or range(num_actors), num_actors)
    each = [options if isinstance(options, Mapping) else options(held) for held in holdings]
    for held, chosen in zip(holdings, each):
        if not isinstance(chosen, Mapping):
            raise TypeError(f"actor_options must return a dict, and for shards {held} it returned {chosen!r}")
        _check_options(chosen)
    sizes = [sum(partitions[shard].nbytes for shard in held if shards) for held in holdings]
    return ActorPool(each, sizes, prefers_this_node=shards is None)


def _check_options(options: Mapping[str, Any]) -> None:
    from raykg_actors.pool import check_options

    check_options(options)


def _deal(shards: range, num_actors: int) -> list[tuple[int, ...]]:
    """Each actor's shards."""
    if num_actors > len(shards):
        return [(shards[actor % len(shards)],) for actor in range(num_actors)]
    book = build_partition_book(len(shards), 0, num_actors)
    return [tuple(shards[place] for place in book.ids_on(actor)) for actor in range(num_actors)]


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
