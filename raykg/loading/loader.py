"""The loader: epochs of step batches, a position that can be saved, and views for ranks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, SupportsIndex, TypeVar

import torch

from raykg import checks
from raykg.batches.plan import Plan
from raykg.batches.stage import Layout, checked_rank
from raykg.caching import cached_property
from raykg.collation.sample_list import Batch, SampleList, step_batch
from raykg.loading import state as states
from raykg.loading.devices import DeviceStream, checked_device
from raykg.loading.frameworks import EpochSetter, StepDataset, StepSampler, only_step, rank_in_options
from raykg.loading.handle import Handle
from raykg.loading.pool import ActorOptions, PartitionPool, Release
from raykg.loading.state import Cursor, Position
from raykg.loading.stream import StepStream
from raykg.ranks import distributed_rank, is_distributed
from raykg_actors.hosts import IN_PROCESS, Rank

L = TypeVar("L", bound="Loader")

_position = partial(tuple.__new__, Position)  # It is three times as fast as the constructor, and runs once a step.

LAYOUTS = ("bess", "global", "ipu")


class _Default(int):
    """A default value that can be told apart from the same number given by the user."""


ONLY_RANK, WHOLE_WORLD = _Default(0), _Default(1)


class Sampler(Protocol):
    """What a loader needs from a sampler."""

    def batch_plan(self, layout: str, fields: tuple[str, ...] | None) -> Plan:
        """How to make these `fields`, or all of them, in one of the LAYOUTS."""


class Loader:
    """Serves a sampler's steps from Ray actors. The bytes are the same however, and wherever, they are made.

    Args:
        sampler: A `ShardedBatchSampler` or a `PaddedBatchSampler`.
        shuffle: Whether each epoch takes the samples in a new order.
        num_actors: By default one for each shard, and at most the cluster's CPUs. Fewer hold several shards each, and
            more take turns. With 0, the work is done in this process and Ray is not imported.
        actor_options: Passed to Ray's `.options()`: one dict for all actors, or a function from an actor's shards to
            its dict.
        pool: Use these actors instead of starting new ones.
        buffer_size: Slots in the *ring*, the memory that is filled ahead of the trainer. A slot holds one step, or
            several small ones.
        buffer_bytes: The most memory that the ring may take. By default 1 GiB or, if that is less, this rank's share of
            an eighth of its container's memory limit.
        timeout: Seconds to wait for a step, including for actors to start or come back, before raising an error.
        device: Where to put the tensors. On CUDA the ring is page-locked, and copies overlap the trainer's work.
        layout: "bess" for sharded embedding tables, "global" for one whole table, or "ipu", which is "bess" with the
            batch and shard axes merged.
        fields: Make only these fields.
        rank: With `world_size`, as `for_rank`, for launchers such as torchrun whose processes share no handle.
        world_size: The number of trainers, which must divide the number of shards. Under torch.distributed, give it
            and `rank`; or give 1, if every rank is to get the same batches.
        options: PopTorch's. They are checked against the sampler, and give `rank` and `world_size`.

    Raises:
        ValueError: If one step does not fit in `buffer_bytes`, or the ranks cannot share the shards evenly.
    """

    # With `batch_sampler`, these are what Hugging Face's Trainer takes from a loader to resume inside an epoch.
    dataset, collate_fn, prefetch_factor = StepDataset(), staticmethod(only_step), None

    # A pickled copy has none of these.
    _plan: Plan | None = None
    _recipe: Callable[[Any], Plan] | None = None  # makes the plan for another setting, if the loader has one to change
    _owns_pool = False
    _parent: Loader | None = None  # of a view, which must not outlive its actors

    def __init__(
        self,
        sampler: Sampler | Plan,
        *,
        shuffle: bool = True,
        num_actors: int | None = None,
        actor_options: ActorOptions | None = None,
        pool: PartitionPool | None = None,
        buffer_size: int = 16,
        buffer_bytes: int | None = None,
        timeout: float = 300.0,
        device: torch.device | str | int | None = None,
        layout: str = "bess",
        fields: Iterable[str] | None = None,
        rank: int | None = ONLY_RANK,
        world_size: int | None = WHOLE_WORLD,
        options: Any = None,
    ) -> None:
        if not isinstance(sampler, Plan) and not hasattr(type(sampler), "batch_plan"):
            hint = ". For batches of a whole graph, use TripleLoader" if hasattr(sampler, "n_relation_type") else ""
            raise TypeError(
                f"sampler must be a ShardedBatchSampler or PaddedBatchSampler, not {type(sampler).__name__}{hint}"
            )
        if pool is not None and (num_actors is not None or actor_options is not None):
            raise ValueError("pool has its actors already; give num_actors and actor_options to PartitionPool")
        device = checked_device(device)
        layout, wanted = checks.choice("layout", layout, LAYOUTS), _checked_fields(fields)
        plan = replace(sampler, wanted=wanted) if isinstance(sampler, Plan) else sampler.batch_plan(layout, wanted)
        own_rank, is_known = _chosen_rank(rank, world_size, options, plan.layout)
        handle = Handle.of(
            plan,
            own_rank,
            knows_its_rank=is_known,
            shuffle=checks.flag("shuffle", shuffle),
            merges_axes=layout == "ipu",
            device=device,
            buffer_size=checks.integer("buffer_size", buffer_size, 1),
            buffer_bytes=None if buffer_bytes is None else checks.integer("buffer_bytes", buffer_bytes, 1),
            timeout=checks.number("timeout", timeout, 1e-3, 1e6),
        )
        self._plan, self._owns_pool, self._cursor = plan, pool is None, Cursor()
        self._pool = PartitionPool(plan, num_actors, actor_options, shards=handle.writers) if pool is None else pool
        checks.instance("pool", self._pool, PartitionPool)
        try:
            self._handle = self._assigned(handle, plan)
            self._open_stream()
            self._stream.may_start_alone = pool is None and plan.is_built_in and bool(self._pool.actors)
        except BaseException:
            self._close_own_pool()
            raise

    def _assigned(self, handle: Handle, plan: Plan) -> Handle:
        return replace(handle, assignment=self._pool.assign(plan, handle.writers))

    def _open_stream(self) -> None:
        handle, hosts = self._handle, self._pool.hosts if self._handle.assignment.key else IN_PROCESS
        self._stream = DeviceStream(handle, hosts, handle.device) if handle.device else StepStream(handle, hosts)
        self._close_stream = Release(self, self._stream.close)
        self._process = os.getpid() if self._reaches_its_hosts() else None

    def _reaches_its_hosts(self) -> bool:
        return self._handle.assignment.key is None or bool(self._pool.hosts.members)

    def _replan(self, setting: Any) -> None:
        """Serves the recipe's plan for `setting`, from the next iteration on."""
        self._check_open()
        self._recipe = self._recipe or self._pool.hosts.unpack(self._handle.packed_recipe)
        plan = replace(self._recipe(setting), wanted=self._handle.wanted)
        handle = self._assigned(self._handle.for_plan(plan), plan)
        if self._plan is None:
            self._handle = replace(handle, fingerprint=self._fingerprint_of(plan))
        else:
            self._handle, self._plan = handle, plan
        vars(self).pop("_fingerprint", None)
        self._stream.may_start_alone &= plan.is_built_in

    @property
    def pool(self) -> PartitionPool:
        """The actors that this loader uses. Other loaders of the same data can share them."""
        return self._pool

    @property
    def sampler(self) -> EpochSetter:
        """An object whose `set_epoch` is this loader's, which is where Lightning and others look for it."""
        return EpochSetter(self.set_epoch, self._follow_lightning)

    @property
    def batch_sampler(self) -> StepSampler:
        """An epoch's steps, as a torch DataLoader's `batch_sampler` has them, for trainers that skip some."""
        return StepSampler(self.__len__, self.set_epoch, self._batches_after)

    def _batches_after(self, n_skipped: int) -> Iterator[SampleList]:
        self._cursor.next_start = Position(self.epoch, self._steps()[n_skipped])
        return iter(self)

    def _rank_now(self) -> Rank:
        handle = self._handle
        return distributed_rank() if handle.is_plain and not handle.knows_its_rank else handle.rank

    def _steps(self, first: int = 0) -> range:
        return self._handle.layout.steps(first, self._rank_now())

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on every rank."""
        return len(self._steps())

    def __iter__(self) -> Iterator[SampleList]:
        """Runs the next epoch, from step 0 unless a position was just set. The first `next()` claims the epoch."""
        self._begin_epoch()
        handle, cursor = self._handle, self._cursor
        layout, rank, batch_class = handle.layout, handle.rank, Batch if handle.is_plain else SampleList
        (epoch, first), most_steps = cursor.claim_epoch()
        steps, notes = handle.steps(first)[:most_steps], layout.notes(rank)
        may_join_group = not handle.knows_its_rank and not is_distributed()
        last, stride = steps[-1] if steps else None, steps.step
        for step, number in zip(steps, layout.batch_numbers(steps, rank)):
            self._check_open()
            if may_join_group and is_distributed():
                cursor.next_start = Position(epoch, step)
                yield from Loader.__iter__(self)
                return
            is_last = step == last
            is_repeat = is_last and layout.is_repeat(step, rank)
            ready = [step_batch(batch_class, self._stream.take(epoch, step), (epoch, number), notes, is_repeat)]
            cursor.position = _position((epoch + 1, 0) if is_last else (epoch, step + stride))
            yield ready.pop()  # an iterator that kept its batch would keep the ring too
        if not steps:  # a position from fewer ranks can leave no whole round
            cursor.position = Position(epoch + 1, 0)

    def with_next(self) -> Iterator[tuple[SampleList, SampleList | None]]:
        """Runs the next epoch as pairs of a batch and the one after it, or None, for code that prepares for that one.

        The saved position follows the first of each pair, as it does in a plain loop.
        """
        batches, cursor = iter(self), self._cursor
        batch = next(batches, None)
        while batch is not None:
            position, following, failure = cursor.position, None, None
            try:
                following = next(batches, None)
            except Exception as error:  # this batch is good; the error is the next one's
                failure = error
            finally:
                further, cursor.position = cursor.position, position
            yield batch, following
            if failure:
                raise failure
            if following is not None:
                self._check_open()
                cursor.position = further
            batch = following

    def _begin_epoch(self) -> None:
        self._check_open()
        handle = self._handle
        if self._plan and self._plan.check_unchanged:
            self._plan.check_unchanged()
        if not handle.knows_its_rank and not handle.is_plain and (n_ranks := distributed_rank().world_size) > 1:
            # Whether a rank is to get its own shards or all of them depends on the model, so this does not guess.
            raise ValueError(
                f"torch.distributed has {n_ranks} ranks, but this loader was not told its rank, so all would get "
                "the same batches. Pass both rank and world_size, or use loader.for_rank(rank, world_size). If the "
                "same batches are what you want, pass world_size=1, or use loader.for_rank(0, 1)"
            )
        if (rank := self._rank_now()) != handle.rank:
            self._handle = replace(handle, rank=rank)
        if not len(self):
            warnings.warn(
                "with drop_last, there are too few rows to give each rank one full batch, so this epoch is empty; "
                "lower batch_size",
                stacklevel=3,
            )
        if self._stream.handle is not self._handle:
            self._stream.switch(self._handle)
        elif handle.user_code:
            self._stream.drop_prefetched()

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration runs."""
        return self._cursor.next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`, from step 0. Setting the epoch that was just restored keeps its step.

        Raises:
            ValueError: If `epoch` is negative.
        """
        self._cursor.set_epoch(checks.integer("epoch", epoch))

    def _follow_lightning(self, epoch: int, most_steps: float) -> None:
        self._cursor.follow_lightning(epoch, most_steps, len(self), len(self._steps(self._cursor.position.step)))

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch handed out, as JSON, with a fingerprint of the data and settings.

        After a `break`, that position is in the middle of the epoch, while this loader goes on to the next epoch. To
        save the position that this loader goes on from, first call `set_epoch(loader.epoch)`.
        """
        return states.dump(self._cursor.position, self._fingerprint, self._handle.filler_first)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start at a saved position. The actors and the world size may have changed.

        Raises:
            ValueError: If the state is from other data or settings. The message names each difference.
        """
        self._cursor.restore(states.load(state, self._fingerprint, self._handle.layout.n_steps))
        if (filler_first := states.has_filler_first(state)) != self._handle.filler_first:
            self._handle = replace(self._handle, filler_first=filler_first)

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return self._fingerprint_of(self._plan) if self._plan else self._handle.fingerprint or {}

    def _fingerprint_of(self, plan: Plan) -> dict[str, Any]:
        return {**plan.fingerprint(), "shuffle": self._handle.shuffle}

    def for_rank(self: L, rank: int, world_size: int, device: torch.device | str | int | None = None) -> L:
        """Returns a loader on the same actors for one of several trainers.

        It starts at this loader's position, and then goes at its own pace. For a sampler's batches, a rank gets its
        own run of shards from every step. For plain batches, the ranks take turns, and this overrides a rank that came
        from torch.distributed.

        Args:
            rank: Which trainer it is for, from 0.
            world_size: The number of trainers. For a sampler's batches, it must divide the number of shards.
            device: Where to put its tensors. By default, where this loader puts them.

        Raises:
            ValueError: If the ranks cannot share the shards, or this loader is closed or serves one rank already.
        """
        self._check_open()
        handle = self._handle
        if handle.rank.world_size > 1 and (handle.knows_its_rank or not handle.is_plain):
            raise ValueError("this loader serves one rank already; call for_rank on a loader of whole batches")
        handle = replace(
            handle,
            rank=_checked_rank(rank, world_size, handle.layout),
            knows_its_rank=True,
            device=handle.device if device is None else checked_device(device),
        )
        state = self._state_with(handle, replace(self._cursor, next_start=self._cursor.position))
        view = type(self).__new__(type(self))
        view.__setstate__({**state, "_plan": self._plan, "_recipe": self._recipe, "_parent": self})
        return view

    def stats(self) -> dict[str, Any]:
        """Returns what this loader has handed out, how long it waited, and the state of its ring.

        The keys are `steps`, `bytes`, `wait_seconds`, `calls` (to actors), `restarts` (after failures), `ring_slots`,
        `ring_bytes`, `ring_filled` and `transports` (by actor). Batches of triples add the number of real `triples`.
        Padded ones add `samples`, `truncated_samples`, `cells`, `padding_cells` and `padding_share`.
        """
        return self._stream.stats()

    def close(self) -> None:
        """Frees the ring, and stops the actors if this loader started them. Batches that are still held stay valid.

        Any thread, or a signal handler, may call it. A consumer that is waiting for a step then gets a ValueError.
        """
        self._stream.is_closed = True
        try:
            self._close_stream()
        finally:
            self._close_own_pool()

    def _close_own_pool(self) -> None:
        if self._owns_pool:
            self._pool.close()

    def terminate(self) -> None:
        """Does what `close` does, by PopTorch's name for it."""
        self.close()

    def _check_open(self) -> None:
        if self._stream.is_closed:
            raise ValueError("the loader is closed")
        self._pool.check_open()
        if self._process != os.getpid():  # a forked child may have got its stream halfway through a step
            if not self._reaches_its_hosts():
                if self._plan is None:
                    raise RuntimeError(
                        "this loader is a copy that has actors but no data, and Ray's connection does not survive a "
                        "fork. Make a new loader here, or start the process with multiprocessing's 'spawn' method"
                    )
                self._handle = self._assigned(self._handle, self._plan)
            self._open_stream()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self._pool.hosts.reduce_for_spawning(self) or super().__reduce_ex__(protocol)

    @cached_property
    def _packed_recipe(self) -> Any:
        """It is kept, since Ray does not count a reference in a plain pickle, and would free what that refers to."""
        if self._parent is not None:
            return self._parent._packed_recipe  # noqa: SLF001
        return self._handle.packed_recipe or (self._recipe and self._pool.hosts.pack(self._recipe))

    def __getstate__(self) -> dict[str, Any]:
        handle = replace(self._handle, fingerprint=self._fingerprint, packed_recipe=self._packed_recipe)
        return self._state_with(handle, replace(self._cursor))

    def _state_with(self, handle: Handle, cursor: Cursor) -> dict[str, Any]:
        """The pool comes before the handle, since it checks that the handle's references are from this Ray."""
        own = "_plan", "_recipe", "_owns_pool", "_parent", "_stream", "_close_stream", "_fingerprint", "_packed_recipe"
        shared = {name: value for name, value in vars(self).items() if name not in own}
        return {"_pool": self._pool, **shared, "_handle": handle, "_cursor": cursor, "closed": self._stream.is_closed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_closed = state.pop("closed")
        vars(self).update(state)
        self._open_stream()
        self._stream.is_closed = is_closed

    def __repr__(self) -> str:
        number, world_size = self._rank_now()
        rank = f", rank {number} of {world_size}" * (world_size > 1)
        state = "closed" if self._stream.is_closed else f"{len(self._pool.actors)} actors"
        return f"<{type(self).__name__} of {len(self):,} steps with {', '.join(self._handle.shown)}{rank}; {state}>"


def _checked_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list of names, such as ['head', 'tail'], not {fields!r}")
    names = tuple(dict.fromkeys(fields))
    if not names:
        raise ValueError("fields must name at least one field, or be None for all")
    return names


def _chosen_rank(rank: int | None, world_size: int | None, options: Any, layout: Layout) -> tuple[Rank, bool]:
    """The rank that a loader's arguments name, and whether they settle it.

    For plain batches they do not if they say no more than torch.distributed does: its group may yet start, or change.
    """
    if options is not None:
        if (rank, world_size) != (0, 1):
            raise ValueError("options give the rank and the world size; leave rank and world_size out")
        return _checked_rank(*rank_in_options(options, layout.n_shard, layout.batches_per_step), layout), True
    if layout.kind != "plain":
        is_known = world_size is not WHOLE_WORLD and (rank is not ONLY_RANK or world_size == 1)
        return _checked_rank(rank, world_size, layout), is_known
    found = distributed_rank()
    if world_size is None and rank in (None, found.number):
        return Rank(), False
    if world_size is None and found.world_size == 1:
        raise ValueError(f"rank is {rank!r}, but torch.distributed is not running to count the ranks; pass world_size")
    if rank is not None or world_size == 1:
        return _checked_rank(rank or 0, found.world_size if world_size is None else world_size, layout), True
    if world_size != found.world_size:
        has = f"has {found.world_size} ranks" if found.world_size > 1 else "is not running"
        raise ValueError(f"world_size is {world_size!r}, but torch.distributed {has}, so it gives no rank; pass rank")
    return Rank(), False


def _checked_rank(rank: Any, world_size: Any, layout: Layout) -> Rank:
    """Raises a ValueError if there is no such rank, or so many ranks cannot share the layout's shards."""
    checked = checked_rank(rank, world_size)
    layout.shards(checked)
    return checked
