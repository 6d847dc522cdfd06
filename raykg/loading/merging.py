"""Merging the actors' work into steps, through the ring.

A slot is free, in flight, or lent. A lent slot comes back when the last view of it is dropped. The ring never lends
its last few slots: a consumer that holds on to batches gets copies, so there is always somewhere to write.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ContextManager, NamedTuple

import numpy as np
import torch

from raykg.loading.plans.job import TALLY, StepPlan
from raykg.loading.state import Position
from raykg.sampling.kernel import Array
from raykg_actors.channels import ChannelLostError, Deployment
from raykg_actors.plans import Run
from raykg_actors.ring import Ring
from raykg_actors.slots import SlotLayout

# An actor call costs 0.5 to 3 ms of CPU. So it fills up to a quarter of the ring, and this much of each slot.
_BYTES_PER_ACTOR = 20 << 20
_BYTES_IN_PROCESS = 1 << 20  # enough to hide Python, and still in the cache when the consumer reads it
_STEPS_OF_USER_CODE = 8  # it runs in the consumer, which should not stall for long


@dataclass(frozen=True)
class Feed:
    """Everything that one consumer's stream is made from."""

    plan: StepPlan
    user_code: Callable[[Run], Mapping[str, Array]] | None
    shards: range
    shuffle: bool
    merges_axes: bool
    buffer_size: int
    buffer_bytes: int
    timeout: float

    def lay_out_ring(self, n_actors: int) -> tuple[SlotLayout, int]:
        """A slot, and how many there are."""
        fields = self.plan.fields(self.shards)
        step_bytes = SlotLayout(fields, 1).nbytes
        if step_bytes > self.buffer_bytes:
            raise ValueError(
                f"one step takes {step_bytes:,} bytes, more than buffer_bytes={self.buffer_bytes:,}. "
                f"{self.plan.shrinking_advice()}, or raise buffer_bytes"
            )
        wanted = min(n_actors * _BYTES_PER_ACTOR or _BYTES_IN_PROCESS, self.buffer_bytes // self.buffer_size)
        steps = min(wanted // step_bytes, _STEPS_OF_USER_CODE if self.user_code else self.plan.n_steps)
        layout = SlotLayout(fields, max(steps, 1))
        return layout, min(self.buffer_size, self.buffer_bytes // layout.nbytes)


class _Order(NamedTuple):
    slot: int
    run: Run
    ticket: Any


class _Connection:
    """One ring and the calls that fill it. After any failure it is closed whole, and another takes over."""

    def __init__(self, feed: Feed, deployment: Deployment, totals: dict[str, float]) -> None:
        self._feed, self._totals = feed, totals
        writers = feed.plan.writers(feed.shards)
        self._n_actors = n_actors = deployment.count_actors(writers)
        self._layout, n_slots = feed.lay_out_ring(n_actors)
        self._ring = Ring(n_slots, self._layout.nbytes, shared=n_actors > 0)
        self.channel = deployment.channel(writers, feed.shards, self._layout, self._ring)
        self._free = list(range(n_slots))
        self._orders: deque[_Order] = deque()
        self._lent: dict[int, weakref.ref[Array]] = {}
        self._next, self._run_length = Position(-1, 0), 1
        self._locks = contextlib.ExitStack()

    def lock_ring(self, locked: Callable[[Array], ContextManager[Any]]) -> None:
        self._locks.enter_context(locked(self._ring.all_slots()))

    def take(self, position: Position, deadline: float) -> tuple[dict[str, Array], int, bool]:
        """The slot's arrays for a run that starts at `position`, its length, and whether the consumer may keep them."""
        for slot in [slot for slot, lease in self._lent.items() if lease() is None]:
            del self._lent[slot]
            self._free.append(slot)
        if position != (self._orders[0].run[:2] if self._orders else self._next):
            self._seek(position, deadline)
        self._order()
        slot, run, ticket = self._orders.popleft()
        memory = self._ring.slot(slot)
        arrays = self._layout.carve(memory, run.n_steps)
        self.channel.collect(ticket, slot, arrays, deadline)
        self._lent[slot] = weakref.ref(memory)
        n_slots = self._ring.n_slots
        return arrays, run.n_steps, len(self._lent) <= n_slots - max(n_slots // 4, 1)

    def _seek(self, position: Position, deadline: float) -> None:
        for slot, _, ticket in self._orders:
            self.channel.abandon(ticket, deadline)
            self._free.append(slot)
        self._orders.clear()
        # Runs start short and double, so that the first batch comes soon and a second seek wastes little.
        self._next, self._run_length = position, 1

    def _order(self) -> None:
        """Puts free slots in flight: one alone if the consumer is waiting for it, and then in growing groups."""
        while self._n_actors or not self._orders:
            size = max(min(len(self._orders), self._ring.n_slots // 4), 1)
            runs = self._next_runs(size) if len(self._free) >= size else []
            if not runs:
                return
            slots = {self._free.pop(): run for run in runs}
            ticket = self.channel.submit(slots)
            self._orders.extend(_Order(slot, run, ticket) for slot, run in slots.items())
            self._totals["calls"] += self._n_actors

    def _next_runs(self, count: int) -> list[Run]:
        feed = self._feed
        runs: list[Run] = []
        while len(runs) < count:
            run = Run(*self._next, min(self._run_length, feed.plan.n_steps - self._next.step), feed.shuffle)
            try:
                runs.append(run._replace(given=feed.user_code(run)) if feed.user_code else run)
            except Exception:
                # The steps before the faulty one are good, so the error waits until the consumer gets there.
                if run.n_steps > 1:
                    self._run_length = 1
                    continue
                if self._orders:
                    break
                raise
            self._next = self._next.after(run.n_steps, feed.plan.n_steps)
            self._run_length = min(2 * self._run_length, self._layout.capacity)
        return runs

    def stats(self) -> dict[str, Any]:
        return {
            "ring_slots": self._ring.n_slots,
            "ring_bytes": self._ring.n_slots * self._layout.nbytes,
            "ring_filled": self.channel.count_ready(order.ticket for order in self._orders),
            "transports": dict(self.channel.transports),
        }

    def close(self) -> None:
        self.channel.close()
        self._locks.close()
        self._ring.close([slot for slot, lease in self._lent.items() if lease() is not None])


class StepStream:
    """Hands out any step that is asked for, fastest when steps are asked for in order.

    `locked` is entered with each ring's memory, for as long as that ring is in use.
    """

    def __init__(self, feed: Feed, locked: Callable[[Array], ContextManager[Any]] | None = None) -> None:
        self._feed, self._locked = feed, locked
        self._connection: _Connection | None = None
        self._names: tuple[str, ...] = ()
        self._steps: Iterator[tuple[torch.Tensor, ...]] = iter(())
        self._epoch = self._first = self._step = self._end = 0
        self._tally = np.zeros((0, len(feed.plan.counters)), np.int64)
        self._counted = np.zeros(len(feed.plan.counters), np.int64)
        self._totals = {"steps": 0, "wait_seconds": 0.0, "calls": 0, "restarts": 0}

    def take(self, deployment: Deployment, epoch: int, step: int) -> dict[str, torch.Tensor]:
        try:
            if step != self._step or epoch != self._epoch or step == self._end:
                self._advance(deployment, Position(epoch, step))
            tensors = next(self._steps)
            self._step += 1
        except BaseException:
            # Ctrl-C can strike between any two lines. Starting afresh is always right, since steps are pure.
            self.disconnect()
            raise
        return dict(zip(self._names, tensors))

    def _advance(self, deployment: Deployment, position: Position) -> None:
        started, feed = time.monotonic(), self._feed
        self._end_run()
        arrays, n_steps, lent = self._take_run(deployment, position, started + feed.timeout)
        self._tally = arrays[TALLY].sum(axis=1)
        fields = feed.plan.split(arrays, n_steps)
        steps = [map(_merged, views) if feed.merges_axes else views for views in fields.values()]
        self._names = tuple(fields)
        self._steps = zip(*(map(torch.from_numpy, views if lent else map(np.copy, views)) for views in steps))
        self._epoch, self._step = position
        self._first, self._end = position.step, position.step + n_steps
        self._totals["wait_seconds"] += time.monotonic() - started

    def _take_run(
        self, deployment: Deployment, position: Position, deadline: float
    ) -> tuple[dict[str, Array], int, bool]:
        while True:
            try:
                connection = self._connection or self._connect(deployment, deadline)
                return connection.take(position, deadline)
            except ChannelLostError as error:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{error} again and again, for longer than the loader's timeout") from error
            self._totals["restarts"] += 1
            # The old connection is closed last, so that the surviving actors keep their indexes.
            with contextlib.closing(connection):
                self._connect(deployment, deadline)

    def _connect(self, deployment: Deployment, deadline: float) -> _Connection:
        self._connection = _Connection(self._feed, deployment, self._totals)
        if self._locked:
            self._connection.lock_ring(self._locked)
        self._connection.channel.connect(deadline)
        return self._connection

    def _end_run(self) -> None:
        handed_out = self._step - self._first
        self._counted += self._tally[:handed_out].sum(axis=0)
        self._totals["steps"] += handed_out
        self._steps, self._first, self._end = iter(()), self._step, self._step

    def count_last_step(self, times: int) -> None:
        """Corrects the totals for a step that was taken ahead of being handed out."""
        self._counted += times * self._tally[self._step - self._first - 1]
        self._totals["steps"] += times

    def stats(self) -> dict[str, Any]:
        handed_out = self._step - self._first
        counted = dict(zip(self._feed.plan.counters, (self._counted + self._tally[:handed_out].sum(axis=0)).tolist()))
        idle = {"ring_slots": 0, "ring_bytes": 0, "ring_filled": 0, "transports": {}}
        ring = self._connection.stats() if self._connection else idle
        return {**self._totals, "steps": self._totals["steps"] + handed_out, **self._feed.plan.report(counted), **ring}

    def disconnect(self) -> None:
        self._end_run()
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _merged(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
