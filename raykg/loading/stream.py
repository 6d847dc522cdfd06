"""Keeping a ring full, and turning its slots into a stream of steps, across any number of failed connections.

A slot is free, in flight, or lent. A lent slot comes back when the last view of it is dropped. The ring never lends
its last few slots: a consumer that holds on to batches gets copies, so there is always somewhere to write.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ContextManager, NamedTuple

import numpy as np
import torch

from raykg.kernels.kernel import Array
from raykg.loading.handle import Handle
from raykg.loading.monitor import Monitor
from raykg.loading.state import Position
from raykg_actors.hosts import IN_PROCESS, ChannelLostError, Deadline, Hosts, Run, StandIn
from raykg_actors.ring import Ring

_HEAD_START_SECONDS = 0.2  # of making batches; a consumer that needs them faster would only slow its actors' start
# Runs grow to this size at first. They grow further only if the consumer has to wait, since that takes more memory.
_RUN_BYTES = 16 << 20


class _Order(NamedTuple):
    slot: int
    run: Run
    ticket: Any


class Connection:
    """One ring and the calls that fill it. After any failure it is closed whole, and another takes over."""

    def __init__(self, handle: Handle, hosts: Hosts, totals: dict[str, float]) -> None:
        self._handle, self._totals = handle, totals
        self._n_actors = n_actors = hosts.count_actors(handle.assignment, handle.writers)
        self._slot, n_slots = handle.lay_out_ring(n_actors)
        self._ring = Ring(n_slots, self._slot.nbytes, shared=n_actors > 0)
        self.channel = hosts.channel(handle.assignment, handle.writers, handle.rank, self._slot, self._ring)
        self._free = list(range(n_slots))
        self._orders: deque[_Order] = deque()
        self._lent: dict[int, weakref.ref[Array]] = {}
        self._copied: list[int] = []  # the slot, if any, whose steps the consumer is getting as copies
        self._inherited: dict[int, Array] = {}  # slots that stay lent, since a forked child may still read them
        self._next, self._run_length = Position(-1, 0), 1
        self._longest_run = min(
            max(_RUN_BYTES * self._slot.capacity // max(self._slot.nbytes, 1), 1), self._slot.capacity
        )
        self.is_stale = False
        """Whether what has been ordered must be ordered again."""
        self.is_retired = False
        self._locks = contextlib.ExitStack()
        self._owner: int | None = os.getpid()
        if n_actors:
            _SHARING.add(self)

    def keep_lent_slots(self) -> None:
        """Never reuses the slots that are lent now. A child that is forked next shares their memory."""
        leases = {slot: lease() for slot, lease in self._lent.copy().items()}
        self._inherited.update({slot: memory for slot, memory in leases.items() if memory is not None})

    def lock_ring(self, locked: Callable[[Array], ContextManager[Any]]) -> None:
        """Enters `locked` with the ring's memory, until the connection is closed."""
        self._locks.enter_context(locked(self._ring.all_slots()))

    def take(self, position: Position, deadline: Deadline) -> tuple[dict[str, Array], Run, bool]:
        """The slot's arrays for a run that starts at `position`, the run, and whether the consumer may keep them."""
        if len(self._inherited) > self._ring.n_slots // 4:
            raise ChannelLostError("forked children have inherited too many of the ring's slots")
        for slot in [slot for slot, lease in self._lent.items() if lease() is None]:
            del self._lent[slot]
            self._free.append(slot)
        if self._copied:
            self._free.append(self._copied.pop())
        if self.is_stale or position != (self._orders[0].run[:2] if self._orders else self._next):
            self._seek(position, deadline)
        self._order(position.epoch)
        slot, run, ticket = self._orders.popleft()
        memory = self._ring.slot(slot)
        arrays = self._slot.carve(memory, run.n_steps)
        may_keep = len(self._lent) < self._ring.n_slots - max(self._ring.n_slots // 4, 1)
        if may_keep:
            self._lent[slot] = weakref.ref(memory)
        else:
            self._copied.append(slot)
        if run.n_steps == self._longest_run < self._slot.capacity and not self.channel.count_ready([ticket]):
            self._longest_run = min(2 * self._longest_run, self._slot.capacity)
        self.channel.collect(ticket, slot, deadline)
        return arrays, run, may_keep

    def _seek(self, position: Position, deadline: Deadline) -> None:
        for slot, _, ticket in self._orders:
            self.channel.abandon(ticket, deadline)
            self._free.append(slot)
        self._orders.clear()
        # Runs start short and double, so that the first batch comes soon.
        self._next, self._run_length, self.is_stale = position, 1, False

    def _order(self, epoch: int) -> None:
        """Puts free slots in flight: one alone if the consumer is waiting for it, and then in growing groups."""
        largest = self._ring.n_slots // max(2 * self.channel.n_replicas, 4)  # so that each actor has a next call
        while self._n_actors or not self._orders:
            size = max(min(len(self._orders), largest), 1)
            runs = self._next_runs(size, epoch) if len(self._free) >= size else []
            if not runs:
                return
            slots = {self._free.pop(): run for run in runs}
            n_calls = self.channel.n_calls
            ticket = self.channel.submit(slots, self._upcoming() if self._orders else ())
            self._orders.extend(_Order(slot, run, ticket) for slot, run in slots.items())
            self._totals["calls"] += self.channel.n_calls - n_calls

    def _upcoming(self) -> Iterator[Run]:
        """What `_next_runs` will give if the consumer does not seek. A user's code is not run to find that out."""
        handle, position, length = self._handle, self._next, self._run_length
        while handle.user_code is None:
            yield (run := self._run_at(position, length))
            position, length = handle.after(position, run.n_steps), min(2 * length, self._longest_run)

    def _run_at(self, position: Position, length: int) -> Run:
        n_steps = min(length, len(self._handle.steps(position.step)))
        return Run(*position, n_steps, self._handle.shuffle, filler_first=self._handle.filler_first)

    def _next_runs(self, count: int, epoch: int) -> list[Run]:
        handle = self._handle
        runs: list[Run] = []
        while len(runs) < count and handle.may_prefetch(self._next, epoch):
            run = self._run_at(self._next, self._run_length)
            try:
                runs.append(run._replace(user_results=handle.user_code(run)) if handle.user_code else run)
            except Exception:
                if not _fails_again(handle, run):  # so it came from a signal handler, say, and waiting would lose it
                    raise
                # The steps before the faulty one are good, so the error waits until the consumer gets there.
                if run.n_steps > 1:
                    self._run_length = 1
                    continue
                if self._orders or runs:
                    break
                raise
            self._next = handle.after(self._next, run.n_steps)
            self._run_length = min(2 * self._run_length, self._longest_run)
        return runs

    def stats(self) -> dict[str, Any]:
        """The entries of `Loader.stats()` that describe the ring."""
        return {
            "ring_slots": self._ring.n_slots,
            "ring_bytes": self._ring.n_slots * self._ring.slot_bytes,
            "ring_filled": self.channel.count_ready(order.ticket for order in self._orders),
            "transports": dict(self.channel.transports),
        }

    def retire(self) -> None:
        """Cancels the orders. It stays open until another has connected, so that the actors keep their indexes."""
        self.is_retired = True
        self._ring.wipe_token()

    def close(self, wait: bool) -> None:
        """Only once, and never in a forked child, which would wipe the ring that it shares with its parent."""
        owner, self._owner = self._owner, None
        if owner != os.getpid():
            return
        try:
            self.channel.close(wait)
            self._locks.close()
        finally:
            self._ring.close([slot for slot, lease in self._lent.items() if lease() is not None])


_SHARING: weakref.WeakSet[Connection] = weakref.WeakSet()


def _before_fork() -> None:
    for connection in list(_SHARING):
        connection.keep_lent_slots()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def _fails_again(handle: Handle, run: Run) -> bool:
    try:
        if handle.user_code:
            handle.user_code(run)
    except Exception:
        return True
    return False


class StepStream:
    """Hands out any step that is asked for, fastest when steps are asked for in order.

    `locked` is entered with each ring's memory, for as long as that ring is in use.
    """

    def __init__(
        self, handle: Handle, hosts: Hosts, locked: Callable[[Array], ContextManager[Any]] | None = None
    ) -> None:
        self.handle, self._hosts, self._locked = handle, hosts, locked
        self.is_closed = False
        self.may_start_alone = False
        """Whether the actors are new, so that this process had better make the first steps than wait for them."""
        self._stand_in: StandIn | None = None
        self._head_start_ends = 0.0  # in `wait_seconds`
        self._waiting = threading.Lock()  # held while a thread uses the connection
        self._connection: Connection | None = None
        # The run that is being handed out, and how far.
        self._names: tuple[str, ...] = ()
        self._tensors: Iterator[tuple[torch.Tensor, ...]] = iter(())
        self._epoch, self._steps, self._n_taken = 0, range(0), 0
        self._tally = np.zeros((0, len(handle.layout.counters)), np.int64)
        self._counted = np.zeros(len(handle.layout.counters), np.int64)
        self._totals = {"steps": 0, "wait_seconds": 0.0, "calls": 0, "restarts": 0}
        self._monitor = Monitor(handle)

    def take(self, epoch: int, step: int) -> dict[str, torch.Tensor]:
        """Returns a step's fields. It waits for them, and connects again after a failure, until the timeout."""
        try:
            steps, n_taken = self._steps, self._n_taken
            if n_taken >= len(steps) or steps[n_taken] != step or epoch != self._epoch:
                with self._waiting:
                    self._advance(Position(epoch, step))
            fields = dict(zip(self._names, next(self._tensors, ())))
            self._n_taken += 1
            if self.is_closed:  # by a signal handler or another thread, so the step may be incomplete
                self._check_open()
        except BaseException:
            # Ctrl-C can strike between any two lines. Starting afresh is always right, since steps are pure.
            self.disconnect(wait=False)
            raise
        return fields

    def _check_open(self) -> None:
        if self.is_closed:
            raise ValueError("the loader was closed while it waited for a step")

    def _advance(self, position: Position) -> None:
        started, handle, connection = time.monotonic(), self.handle, self._connection
        self._end_run()
        try:
            arrays, run, is_lent = self._take_run(position, Deadline(handle.timeout, self._check_open))
        except Exception:
            self._check_open()  # closing also stops the actors, whose errors are then beside the point
            raise
        views, self._tally = handle.layout.split(handle.shown, arrays, run, handle.rank)
        fields = [map(_merged, each) if handle.merges_axes else each for each in views.values()]
        self._tensors = zip(*(map(torch.from_numpy, each if is_lent else map(np.copy, each)) for each in fields))
        self._names, self._epoch, self._steps = tuple(views), run.epoch, handle.steps(run.step)[: run.n_steps]
        now = time.monotonic()
        self._totals["wait_seconds"] += now - started
        if self._connection is not connection:
            self._monitor.begin(now, self.stats())
            self._head_start_ends = self._totals["wait_seconds"] + _HEAD_START_SECONDS
        elif self._monitor.is_due(now) and not self._stand_in:
            self._monitor.review(now, self.stats())

    def _take_run(self, position: Position, deadline: Deadline) -> tuple[dict[str, Array], Run, bool]:
        if self.may_start_alone:
            self._start_alone(position)
        elif self._stand_in and not self._stays_alone(self._stand_in, position):
            self.disconnect()
        while True:
            self._check_open()
            connection = self._connection
            if connection is None or connection.is_retired:
                connection = self._connect(deadline)
            try:
                return connection.take(position, deadline)
            except ChannelLostError as error:
                self._check_open()
                if deadline.seconds_left < 0:
                    raise TimeoutError(f"{error} again and again, for longer than the loader's timeout") from error
            self._totals["restarts"] += 1
            connection.retire()

    def _start_alone(self, position: Position) -> None:
        self.may_start_alone, handle = False, self.handle
        if not self._nears_the_end(position):
            run, slot = Run(*position, 1, handle.shuffle), handle.lay_out_ring(0)[0]
            self._stand_in = self._hosts.stand_in(handle.assignment, handle.rank, slot, run)

    def _stays_alone(self, stand_in: StandIn, position: Position) -> bool:
        has_time = self._totals["wait_seconds"] < self._head_start_ends
        return stand_in.is_needed() and has_time and not self._nears_the_end(position)

    def _nears_the_end(self, position: Position) -> bool:
        """The actors make an epoch's last run, so that no epoch ends without an error if they cannot start."""
        return len(self.handle.steps(position.step)) <= self.handle.lay_out_ring(0)[0].capacity

    def _connect(self, deadline: Deadline) -> Connection:
        handle, hosts, retired = self.handle, self._hosts, self._connection
        if self._stand_in:
            handle, hosts = replace(handle, assignment=self._stand_in.assignment), IN_PROCESS
        self._connection = connection = Connection(handle, hosts, self._totals)
        try:
            connection.channel.connect(deadline)
        finally:
            if retired:
                retired.close(wait=False)
        if self._locked:
            connection.lock_ring(self._locked)
        return connection

    def _end_run(self) -> None:
        n_taken, self._n_taken, self._steps, self._tensors = self._n_taken, 0, range(0), iter(())
        self._counted += self._tally[:n_taken].sum(axis=0)
        self._totals["steps"] += n_taken

    def _count_last_step(self, times: int) -> None:
        """Corrects the totals for a step that was taken ahead of being handed out."""
        self._counted += times * self._tally[self._n_taken - 1]
        self._totals["steps"] += times

    def stats(self) -> dict[str, Any]:
        """Returns what `Loader.stats` gives."""
        layout, n_taken, connection = self.handle.layout, self._n_taken, self._connection
        counted = dict(zip(layout.counters, (self._counted + self._tally[:n_taken].sum(axis=0)).tolist()))
        idle = {"ring_slots": 0, "ring_bytes": 0, "ring_filled": 0, "transports": {}}
        ring = connection.stats() if connection else idle
        return {**self._totals, "steps": self._totals["steps"] + n_taken, **layout.report(counted), **ring}

    def drop_prefetched(self) -> None:
        """Has the following steps made again."""
        self._end_run()
        if self._connection:
            self._connection.is_stale = True

    def switch(self, handle: Handle) -> None:
        """Goes on with other settings or another plan, and keeps the totals."""
        self.drop_prefetched()
        self.handle, self._monitor.handle, self._stand_in = handle, handle, None
        if connection := self._connection:
            connection.retire()

    def disconnect(self, wait: bool = True) -> None:
        """Frees the ring. A finalizer must not `wait`, since it may be running on one of Ray's own threads."""
        self._end_run()
        connection, self._connection, self._stand_in = self._connection, None, None
        if connection:
            connection.close(wait)
            if wait:
                self._monitor.publish(self.stats())

    def close(self, wait: bool) -> None:
        """Any thread may call it. If the consumer is waiting for a step, it wakes, and frees the ring itself."""
        self.is_closed = True
        if self._waiting.acquire(blocking=False):
            try:
                self.disconnect(wait)
            finally:
                self._waiting.release()


def _merged(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
