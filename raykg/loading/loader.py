"""The loader: epochs of step batches, a position that can be saved, and views for ranks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol, SupportsIndex, TypeVar

import torch

from raykg import checks
from raykg.batches.plan import Plan
from raykg.batches.stage import Layout
from raykg.caching import cached_property
from raykg.collation.sample_list import SampleList, step_batch
from raykg.loading import devices
from raykg.loading import state as states
from raykg.loading.devices import DeviceStream, checked_device
from raykg.loading.feed import Feed
from raykg.loading.frameworks import EpochSetter, StepDataset, StepSampler, only_step
from raykg.loading.pool import ActorOptions, PartitionPool, Release
from raykg.loading.state import Position
from raykg.loading.stream import StepStream
from raykg.ranks import distributed_rank, is_distributed
from raykg_actors.channels import Deployment, LocalDeployment
from raykg_actors.plans import Rank

L = TypeVar("L", bound="Loader")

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

    _batch_class: ClassVar[type[SampleList]] = SampleList
    # With `batch_sampler`, these are what Hugging Face's Trainer takes from a loader to resume inside an epoch.
    dataset, collate_fn, prefetch_factor = StepDataset(), staticmethod(only_step), None

    def __init__(
        self,
        sampler: Sampler,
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
        rank: int = ONLY_RANK,
        world_size: int = WHOLE_WORLD,
        options: Any = None,
    ) -> None:
        if not hasattr(type(sampler), "batch_plan"):
            hint = ". For batches of a whole graph, use TripleLoader" if hasattr(sampler, "n_relation_type") else ""
            raise TypeError(
                f"sampler must be a ShardedBatchSampler or PaddedBatchSampler, not {type(sampler).__name__}{hint}"
            )
        if pool is not None and (num_actors is not None or actor_options is not None):
            raise ValueError("pool has its actors already; give num_actors and actor_options to PartitionPool")
        self._device = checked_device(device)
        plan = sampler.batch_plan(checks.choice("layout", layout, LAYOUTS), _checked_fields(fields))
        self._knows_its_rank = options is not None or (
            world_size is not WHOLE_WORLD and (rank is not ONLY_RANK or world_size == 1)
        )
        if options is not None:
            if (rank, world_size) != (0, 1):
                raise ValueError("options give the rank and the world size; leave rank and world_size out")
            rank, world_size = devices.checked_rank(options, plan.layout.n_shard, plan.layout.batches_per_step)
        feed = Feed.of(
            plan,
            _checked_rank(rank, world_size, plan.layout),
            shuffle=checks.flag("shuffle", shuffle),
            merges_axes=layout == "ipu",
            buffer_size=checks.integer("buffer_size", buffer_size, 1),
            buffer_bytes=None if buffer_bytes is None else checks.integer("buffer_bytes", buffer_bytes, 1),
            timeout=checks.number("timeout", timeout, 1e-3, 1e6),
        )
        self._plan: Plan | None = plan
        self._check_unchanged, self._owns_pool = plan.check_unchanged, pool is None
        self._pool = self._start_pool(plan, feed.writers, num_actors, actor_options) if pool is None else pool
        checks.instance("pool", self._pool, PartitionPool)
        self._kept_alive: Loader | None = None
        self._position = self._next_start = Position(0, 0)
        self._has_data = True  # as a view has, and a pickled copy has not
        self._lightning_lead = self._epochs_to_catch_up = 0
        self._most_steps_next: int | None = None
        try:
            self._open(feed, self._pool.deploy(plan, feed.writers))
        except BaseException:
            self._close_own_pool()
            raise

    def _start_pool(
        self, plan: Plan, writers: range, num_actors: int | None, options: ActorOptions | None
    ) -> PartitionPool:
        return PartitionPool(plan.source, num_actors, options, shards=writers)

    def _open(self, feed: Feed, deployment: Deployment) -> None:
        self._stream = DeviceStream(feed, deployment, self._device) if self._device else StepStream(feed, deployment)
        self._process, self._close_stream = os.getpid(), Release(self, self._stream.close)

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
        self._next_start = Position(self.epoch, self._steps()[n_skipped])
        return iter(self)

    def _rank_now(self) -> Rank:
        return self._stream.feed.rank

    def _steps(self, first: int = 0) -> range:
        return self._stream.feed.layout.steps(first, self._rank_now())

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on every rank."""
        return len(self._steps())

    def __iter__(self) -> Iterator[SampleList]:
        """Runs the next epoch, from step 0 unless a position was just set. The first `next()` claims the epoch."""
        self._begin_epoch()
        feed, batch_class, (epoch, first) = self._stream.feed, self._batch_class, self._next_start
        self._position, self._next_start = self._next_start, Position(epoch + 1, 0)
        steps, notes = feed.steps(first)[: self._most_steps_next], feed.layout.notes(feed.rank)
        self._most_steps_next = None
        may_join_group = not self._knows_its_rank and not is_distributed()
        for step, number in zip(steps, feed.layout.batch_numbers(steps, feed.rank)):
            self._check_open()
            if may_join_group and is_distributed():
                self._next_start = Position(epoch, step)
                yield from Loader.__iter__(self)
                return
            is_last = step == steps[-1]
            is_repeat = is_last and feed.layout.is_repeat(step, feed.rank)
            ready = [step_batch(batch_class, self._stream.take(epoch, step), (epoch, number), notes, is_repeat)]
            self._position = Position(epoch + 1, 0) if is_last else Position(epoch, step + steps.step)
            yield ready.pop()  # an iterator that kept its batch would keep the ring too
        if not steps:  # a position from fewer ranks can leave no whole round
            self._position = Position(epoch + 1, 0)

    def with_next(self) -> Iterator[tuple[SampleList, SampleList | None]]:
        """Runs the next epoch as pairs of a batch and the one after it, or None, for code that prepares for that one.

        The saved position follows the first of each pair, as it does in a plain loop.
        """
        batches = iter(self)
        batch = next(batches, None)
        while batch is not None:
            position, following, failure = self._position, None, None
            try:
                following = next(batches, None)
            except Exception as error:  # this batch is good; the error is the next one's
                failure = error
            finally:
                further, self._position = self._position, position
            yield batch, following
            if failure:
                raise failure
            if following is not None:
                self._check_open()
                self._position = further
            batch = following

    def _begin_epoch(self) -> None:
        self._check_open()
        if self._check_unchanged:
            self._check_unchanged()
        if self._stream.feed.user_code:
            self._stream.drop_prefetched()
        if not self._knows_its_rank:
            self._settle_rank()

    def _settle_rank(self) -> None:
        """Whether a rank is to get its own shards or all of them depends on the model, so this does not guess."""
        if (found := distributed_rank()).world_size > 1:
            raise ValueError(
                f"torch.distributed has {found.world_size} ranks, but this loader was not told its rank, so all would "
                "get the same batches. Pass both rank and world_size, or use loader.for_rank(rank, world_size). If the "
                "same batches are what you want, pass world_size=1, or use loader.for_rank(0, 1)"
            )

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration runs."""
        return self._next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`, from step 0. Setting the epoch that was just restored keeps its step.

        Raises:
            ValueError: If `epoch` is negative.
        """
        if checks.integer("epoch", epoch) != self.epoch:
            self._next_start = Position(int(epoch), 0)
        self._position, self._epochs_to_catch_up, self._most_steps_next = self._next_start, 0, None

    def _follow_lightning(self, epoch: int, most_steps: float) -> None:
        """Prepares the epoch that Lightning calls `epoch`, and cuts to `most_steps`.

        Lightning's count runs ahead once `max_steps` has cut an epoch short. And the first epoch of a resumed run can
        end too soon, as Lightning counts its steps without asking the loader. So the first two go by the position.
        """
        if self._epochs_to_catch_up:
            self._epochs_to_catch_up -= 1
            n_done = len(self) - len(self._steps(self._position.step))
            if n_done >= most_steps:
                self._position, n_done = Position(self._position.epoch + 1, 0), 0
            self._most_steps_next = int(min(most_steps, len(self))) - n_done
            self._next_start, self._lightning_lead = self._position, epoch - self._position.epoch
        else:
            self._lightning_lead = self._lightning_lead if epoch else 0
            self.set_epoch(epoch - self._lightning_lead)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch handed out, as JSON, with a fingerprint of the data and settings.

        After a `break`, that position is in the middle of the epoch, while this loader goes on to the next epoch. To
        save the position that this loader goes on from, first call `set_epoch(loader.epoch)`.
        """
        return states.dump(self._position, self._fingerprint, self._stream.feed.filler_first)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start at a saved position. The actors and the world size may have changed.

        Raises:
            ValueError: If the state is from other data or settings. The message names each difference.
        """
        self._position = self._next_start = states.load(state, self._fingerprint, self._stream.feed.layout.n_steps)
        self._epochs_to_catch_up, self._most_steps_next = 2, None
        stream, filler_first = self._stream, states.has_filler_first(state)
        if filler_first != stream.feed.filler_first:
            stream.switch(replace(stream.feed, filler_first=filler_first), stream.deployment)

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        assert self._plan is not None, "a copy gets its fingerprint when it is made"
        return {**self._plan.fingerprint(), "shuffle": self._stream.feed.shuffle}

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
        self._check_can_split()
        feed = self._stream.feed
        feed = replace(feed, rank=_checked_rank(rank, world_size, feed.layout))
        state = {
            **self.__getstate__(),
            "_stream": (feed, self._stream.deployment, False),
            "_device": self._device if device is None else checked_device(device),
            "_kept_alive": self,
            "_plan": self._plan,
            "_has_data": self._has_data,
            "_check_unchanged": self._check_unchanged,
            "_next_start": self._position,
            "_knows_its_rank": True,
        }
        view = type(self).__new__(type(self))
        view.__setstate__(state)
        return view

    def _check_can_split(self) -> None:
        if self._stream.feed.rank.world_size > 1:
            raise ValueError("this loader serves one rank already; call for_rank on a loader of whole batches")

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
            feed, deployment = self._stream.feed, self._reachable(self._stream.deployment)
            if self._plan and deployment is not self._stream.deployment:
                feed = feed.for_plan(self._plan)
            self._open(feed, deployment)

    def _reachable(self, deployment: Deployment) -> Deployment:
        """`deployment` or, in a forked child that cannot reach its actors, the same work in this process."""
        if not self._pool.is_inherited or isinstance(deployment, LocalDeployment):
            return deployment
        if self._plan is None or not self._has_data:
            raise RuntimeError(
                "this loader is a copy that has actors but no data, and Ray's connection does not survive a fork. "
                "Make a new loader here, or start the process with multiprocessing's 'spawn' method"
            )
        return self._pool.deploy(self._plan, self._stream.feed.for_plan(self._plan).writers)

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self._pool.for_spawned_process(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        stream = self._stream
        state = {**vars(self), "_fingerprint": self._fingerprint}
        state.update(_plan=None, _has_data=False, _kept_alive=None, _check_unchanged=None)
        del state["_close_stream"]
        return {**state, "_owns_pool": False, "_stream": (stream.feed, stream.deployment, stream.is_closed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        feed, deployment, is_closed = state["_stream"]
        self._open(feed, deployment)
        self._stream.is_closed = is_closed
        if self._pool.is_inherited:
            self._process = -1  # so that its first use looks for a way to do without the actors

    def __repr__(self) -> str:
        feed, (number, world_size) = self._stream.feed, self._rank_now()
        rank = f", rank {number} of {world_size}" * (world_size > 1)
        state = "closed" if self._stream.is_closed else f"{len(self._pool.actors)} actors"
        return f"<{type(self).__name__} of {len(self):,} steps with {', '.join(feed.shown)}{rank}; {state}>"


class EpochLoader(Loader):
    """Has actors only while an epoch runs, as a torch DataLoader without `persistent_workers` has workers.

    Once it has a view or a copy, which need the actors too, it keeps them.
    """

    def __init__(self, sampler: Sampler, *, num_actors: int, **settings: Any) -> None:
        super().__init__(sampler, num_actors=num_actors, **settings)
        self._num_actors, self._releases, self._released = num_actors, True, False
        self._n_running = 0

    def __iter__(self) -> Iterator[SampleList]:
        self._n_running += 1
        has_ended = False
        try:
            yield from super().__iter__()
            has_ended = True
        finally:
            self._n_running -= 1
            if self._releases and not self._n_running and self._process == os.getpid():
                # An iterator that was dropped early may be collected on any thread, so it must not wait.
                self._stream.disconnect(wait=has_ended)
                self._pool.close(wait=has_ended)
                self._released = True

    def _check_open(self) -> None:
        if self._released and self._plan is not None and not self._stream.is_closed:
            feed = self._stream.feed
            self._pool = self._start_pool(self._plan, feed.writers, self._num_actors, None)
            if self._stream.is_closed:  # meanwhile, by another thread, which could not yet see this pool
                self._pool.close()
            else:
                self._stream.switch(feed, self._pool.deploy(self._plan, feed.writers))
            self._released = False
        super()._check_open()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        self._check_open()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        self._releases = False
        return super().__getstate__()


def _checked_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list of names, such as ['head', 'tail'], not {fields!r}")
    names = tuple(dict.fromkeys(fields))
    if not names:
        raise ValueError("fields must name at least one field, or be None for all")
    return names


def _checked_rank(rank: int, world_size: int, layout: Layout) -> Rank:
    """Raises a ValueError if there is no such rank, or so many ranks cannot share the layout's shards."""
    world_size = checks.integer("world_size", world_size, 1)
    checked = Rank(checks.integer("rank", rank, maximum=world_size - 1), world_size)
    layout.shards(checked)
    return checked
