"""The loader: epochs of step batches, a position that can be saved, and views for ranks."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from raykg import checks
from raykg.collation.sample_list import SampleList, step_batch
from raykg.graph.books import build_partition_book
from raykg.loading import ipu
from raykg.loading import state as states
from raykg.loading.devices import DeviceStream, checked_device
from raykg.loading.feed import Feed
from raykg.loading.merging import StepStream
from raykg.loading.plans.job import StepSampler
from raykg.loading.pool import ActorOptions, PartitionPool, on_release
from raykg.loading.state import Position
from raykg_actors.channels import Deployment

L = TypeVar("L", bound="Loader")

LAYOUTS = ("bess", "global", "ipu")


class Loader:
    """Serves a sampler's steps from Ray actors. The bytes are the same however, and wherever, they are made.

    Args:
        sampler: A `ShardedBatchSampler` or a `PaddedBatchSampler`.
        shuffle: Whether each epoch takes the samples in a new order.
        num_actors: As for `PartitionPool`. With 0, the work is done in this process and Ray is not imported.
        actor_options: As for `PartitionPool`.
        pool: Use these actors instead of starting new ones.
        buffer_size: Slots in the ring. A slot holds one step, or a run of small ones.
        buffer_bytes: The most memory that the ring may take.
        timeout: Seconds to wait for a step, including for actors to start or come back, before raising an error.
        device: Where to put the tensors. On CUDA the ring is page-locked, and copies overlap the trainer's work.
        layout: "bess" for sharded embedding tables, "global" for one whole table, or "ipu", which is "bess" with the
            step and shard axes merged.
        fields: Make only these fields.
        rank: With `world_size`, as `for_rank`, for launchers such as torchrun whose processes share no handle.
        options: PopTorch's. They are checked against the sampler, and give `rank` and `world_size`.
    """

    def __init__(
        self,
        sampler: StepSampler,
        *,
        shuffle: bool = True,
        num_actors: int | None = None,
        actor_options: ActorOptions | None = None,
        pool: PartitionPool | None = None,
        buffer_size: int = 16,
        buffer_bytes: int = 1 << 30,
        timeout: float = 300.0,
        device: torch.device | str | int | None = None,
        layout: str = "bess",
        fields: Iterable[str] | None = None,
        rank: int = 0,
        world_size: int = 1,
        options: Any = None,
    ) -> None:
        if not hasattr(type(sampler), "_job"):
            raise TypeError(
                f"sampler must be a ShardedBatchSampler or PaddedBatchSampler, not {type(sampler).__name__}"
            )
        if pool is not None and (num_actors is not None or actor_options is not None):
            raise ValueError("pool has its actors already; give num_actors and actor_options to PartitionPool")
        self._sampler: StepSampler | None = sampler
        self._device = checked_device(device)
        job = sampler._job(checks.choice("layout", layout, LAYOUTS), _checked_fields(fields))
        if options is not None:
            if (rank, world_size) != (0, 1):
                raise ValueError("options give the rank and the world size; leave rank and world_size out")
            rank, world_size = ipu.checked_rank(options, job.plan.n_shard, job.plan.batches_per_step)
        feed = Feed(
            job.plan,
            job.user_code,
            shards=_shards_of(rank, world_size, job.plan.n_shard),
            shuffle=checks.flag("shuffle", shuffle),
            merges_axes=layout == "ipu",
            buffer_size=checks.integer("buffer_size", buffer_size, 1),
            buffer_bytes=checks.integer("buffer_bytes", buffer_bytes, 1),
            timeout=checks.number("timeout", timeout, 1e-3, 1e6),
        )
        feed.check_fits(sampler._shrinking_advice)
        writers, self._owns_pool = job.plan.writers(feed.shards), pool is None
        if pool is None:
            pool = PartitionPool._for_shards(sampler._source, writers, num_actors, actor_options)
        checks.instance("pool", pool, PartitionPool)._check_holds(sampler._source, writers)
        self._pool = pool
        self._deployment: Deployment | None = pool._deploy(job)
        self._parent: Loader | None = None
        self._position = self._next_start = Position(0, 0)
        self._open(feed)

    def _open(self, feed: Feed) -> None:
        self._feed, self._origin = feed, (feed.plan.sharding_digest, feed.shards.start, feed.plan.local_sampling)
        self._stream = DeviceStream(feed, self._device) if self._device else StepStream(feed)
        self._process = os.getpid()
        self._close_stream = on_release(self, self._stream.disconnect)

    @property
    def pool(self) -> PartitionPool:
        return self._pool

    def __len__(self) -> int:
        """Steps in an epoch; the same on every rank."""
        return self._feed.plan.n_steps

    def __iter__(self) -> Iterator[SampleList]:
        """Runs the next epoch, from step 0 unless a position was just set. The first `next()` claims the epoch."""
        self._check_open()
        epoch, first = self._next_start
        self._next_start = Position(epoch + 1, 0)
        self._position = Position(epoch, first)
        for step in range(first, len(self)):
            yield self._hand_out(epoch, step)

    def _hand_out(self, epoch: int, step: int) -> SampleList:
        deployment = self._check_open()
        try:
            fields = self._stream.take(deployment, epoch, step)
        finally:
            if self._deployment is None:  # by a signal handler or another thread, so the step may be incomplete
                self._stream.disconnect()
                raise ValueError("the loader was closed while it waited for a step")
        batch = step_batch(SampleList, fields, (epoch, step), self._origin)
        self._position = Position(epoch, step).after(1, self._feed.plan.n_steps)
        return batch

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration runs."""
        return self._next_start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`. Setting the epoch that was just restored keeps its step."""
        if checks.integer("epoch", epoch) != self.epoch:
            self._next_start = Position(int(epoch), 0)
        self._position = self._next_start

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as JSON, with a fingerprint of the data and settings."""
        return states.dump(self._position, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start at a saved position. The actors and the world size may have changed."""
        self._position = self._next_start = states.load(state, self._identity, len(self))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        assert self._sampler is not None, "a copy gets its identity when it is made"
        return {**self._sampler._identity(), "shuffle": self._feed.shuffle, **self._sampler._source._identity}

    def for_rank(self, rank: int, world_size: int, device: torch.device | str | int | None = None) -> Loader:
        """A loader on the same actors for one rank's run of shards: this one's batches, sliced on the shard axis.

        It starts at this loader's position, and then goes at its own pace.
        """
        self._check_open()
        n_shard = self._feed.plan.n_shard
        if len(self._feed.shards) != n_shard:
            raise ValueError("this loader serves one rank already; call for_rank on a loader of whole batches")
        view = copy.copy(self)
        view._device = self._device if device is None else checked_device(device)
        view._open(replace(self._feed, shards=_shards_of(rank, world_size, n_shard)))
        view._parent, view._next_start = self, self._position
        return view

    def stats(self) -> dict[str, Any]:
        """What this loader has handed out, how long it waited, and the state of its ring."""
        return self._stream.stats()

    def close(self) -> None:
        """Frees the ring, and stops the actors if this loader started them. Batches that are still held stay valid."""
        self._deployment = None
        try:
            self._close_stream()
        finally:
            if self._owns_pool:
                self._pool.close()

    def terminate(self) -> None:
        """`close`, by PopTorch's name."""
        self.close()

    def _check_open(self) -> Deployment:
        if self._deployment is None:
            raise ValueError("the loader is closed")
        if self._pool._actors and self._process != os.getpid():
            raise RuntimeError(
                "Ray's connection does not survive a fork; make the loader in the child, or use num_actors=0"
            )
        self._pool._check_open()
        return self._deployment

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_identity": self._identity, "_sampler": None, "_parent": None, "_owns_pool": False}
        del state["_stream"], state["_close_stream"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._feed)


class EpochLoader(Loader):
    """Has actors only while an epoch runs, as a torch DataLoader without `persistent_workers` has workers.

    Once it has a view or a copy, which need the actors too, it keeps them.
    """

    def __init__(self, sampler: StepSampler, *, num_actors: int, **settings: Any) -> None:
        super().__init__(sampler, num_actors=num_actors, **settings)
        self._num_actors, self._releases, self._released = num_actors, True, False
        self._n_running = 0

    def __iter__(self) -> Iterator[SampleList]:
        self._n_running += 1
        try:
            yield from super().__iter__()
        finally:
            self._n_running -= 1
            if self._releases and not self._n_running:
                self._stream.disconnect()
                self._pool.close()
                self._released = True

    def _check_open(self) -> Deployment:
        if self._released and self._deployment is not None and self._sampler is not None:
            self._pool = PartitionPool._for_shards(self._sampler._source, self._pool._shards, self._num_actors, None)
            self._deployment, self._released = self._pool._deploy(self._sampler._job("bess", None)), False
        return super()._check_open()

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        self._releases = False
        return super().__getstate__()


def _shards_of(rank: int, world_size: int, n_shard: int) -> range:
    shards = build_partition_book(n_shard, rank, world_size).ids_on(rank)
    if n_shard % world_size:
        raise ValueError(f"world_size must divide the {n_shard} shards, and {world_size} does not")
    return shards


def _checked_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list of names, such as ['head', 'tail'], not {fields!r}")
    names = tuple(dict.fromkeys(fields))
    if not names:
        raise ValueError("fields must name at least one field, or be None for all")
    return names
