"""Turning filled slots into a stream of steps, across any number of failed connections."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ContextManager

import numpy as np
import torch

from raykg.kernels.kernel import Array
from raykg.loading.connection import Connection
from raykg.loading.feed import Feed
from raykg.loading.monitor import Monitor
from raykg.loading.state import Position
from raykg_actors.channels import ChannelLostError, Deployment
from raykg_actors.deadline import Deadline
from raykg_actors.plans import Run


class StepStream:
    """Hands out any step that is asked for, fastest when steps are asked for in order.

    `locked` is entered with each ring's memory, for as long as that ring is in use.
    """

    def __init__(
        self, feed: Feed, deployment: Deployment, locked: Callable[[Array], ContextManager[Any]] | None = None
    ) -> None:
        self.feed, self.deployment, self._locked = feed, deployment, locked
        self.is_closed = False
        self._waiting = threading.Lock()  # held while a thread uses the connection
        self._connection: Connection | None = None
        # The run that is being handed out, and how far.
        self._names: tuple[str, ...] = ()
        self._tensors: Iterator[tuple[torch.Tensor, ...]] = iter(())
        self._epoch, self._steps, self._n_taken = 0, range(0), 0
        self._tally = np.zeros((0, len(feed.layout.counters)), np.int64)
        self._counted = np.zeros(len(feed.layout.counters), np.int64)
        self._totals = {"steps": 0, "wait_seconds": 0.0, "calls": 0, "restarts": 0}
        self._monitor = Monitor(feed)

    def take(self, epoch: int, step: int) -> dict[str, torch.Tensor]:
        """Returns a step's fields. It waits for them, and connects again after a failure, until the feed's timeout."""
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
        started, feed, connection = time.monotonic(), self.feed, self._connection
        self._end_run()
        try:
            arrays, run, is_lent = self._take_run(position, Deadline(feed.timeout, self._check_open))
        except Exception:
            self._check_open()  # closing also stops the actors, whose errors are then beside the point
            raise
        views, self._tally = feed.layout.split(feed.shown, arrays, run, feed.rank)
        fields = [map(_merged, each) if feed.merges_axes else each for each in views.values()]
        self._tensors = zip(*(map(torch.from_numpy, each if is_lent else map(np.copy, each)) for each in fields))
        self._names, self._epoch, self._steps = tuple(views), run.epoch, feed.steps(run.step)[: run.n_steps]
        now = time.monotonic()
        self._totals["wait_seconds"] += now - started
        if self._connection is not connection:
            self._monitor.begin(now, self.stats())
        elif self._monitor.is_due(now):
            self._monitor.review(now, self.stats())

    def _take_run(self, position: Position, deadline: Deadline) -> tuple[dict[str, Array], Run, bool]:
        while True:
            self._check_open()
            try:
                connection = self._connection or self._connect(deadline)
                return connection.take(position, deadline)
            except ChannelLostError as error:
                self._check_open()
                if deadline.seconds_left < 0:
                    raise TimeoutError(f"{error} again and again, for longer than the loader's timeout") from error
            self._totals["restarts"] += 1
            try:
                self._connect(deadline)
            finally:
                connection.close(wait=False)  # last, so that the surviving actors keep their indexes

    def _connect(self, deadline: Deadline) -> Connection:
        self._connection = connection = Connection(self.feed, self.deployment, self._totals)
        if self._locked:
            connection.lock_ring(self._locked)
        connection.channel.connect(deadline)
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
        layout, n_taken, connection = self.feed.layout, self._n_taken, self._connection
        counted = dict(zip(layout.counters, (self._counted + self._tally[:n_taken].sum(axis=0)).tolist()))
        idle = {"ring_slots": 0, "ring_bytes": 0, "ring_filled": 0, "transports": {}}
        ring = connection.stats() if connection else idle
        return {**self._totals, "steps": self._totals["steps"] + n_taken, **layout.report(counted), **ring}

    def drop_prefetched(self) -> None:
        """Has the following steps made again."""
        self._end_run()
        if self._connection:
            self._connection.is_stale = True

    def switch(self, feed: Feed, deployment: Deployment) -> None:
        """Goes on with other settings or hosts, and keeps the totals."""
        self.disconnect()
        self.feed, self.deployment, self._monitor = feed, deployment, Monitor(feed)

    def disconnect(self, wait: bool = True) -> None:
        """Frees the ring. A finalizer must not `wait`, since it may be running on one of Ray's own threads."""
        self._end_run()
        connection, self._connection = self._connection, None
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
