"""Merging the actors' work into a stream of steps, across any number of failed connections."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ContextManager

import numpy as np
import torch

from raykg.kernels.kernel import Array
from raykg.loading.connection import Connection
from raykg.loading.feed import Feed
from raykg.loading.monitor import Monitor
from raykg.loading.plans.job import TALLY
from raykg.loading.state import Position
from raykg_actors.channels import ChannelLostError, Deployment


class StepStream:
    """Hands out any step that is asked for, fastest when steps are asked for in order.

    `locked` is entered with each ring's memory, for as long as that ring is in use.
    """

    def __init__(self, feed: Feed, locked: Callable[[Array], ContextManager[Any]] | None = None) -> None:
        self._feed, self._locked = feed, locked
        self._connection: Connection | None = None
        self._names: tuple[str, ...] = ()
        self._steps: Iterator[tuple[torch.Tensor, ...]] = iter(())
        self._epoch = self._first = self._step = self._end = 0
        self._tally = np.zeros((0, len(feed.plan.counters)), np.int64)
        self._counted = np.zeros(len(feed.plan.counters), np.int64)
        self._totals = {"steps": 0, "wait_seconds": 0.0, "calls": 0, "restarts": 0}
        self._monitor = Monitor(feed)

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
        started, feed, connection = time.monotonic(), self._feed, self._connection
        self._end_run()
        arrays, n_steps, lent = self._take_run(deployment, position, started + feed.timeout)
        self._tally = arrays[TALLY].sum(axis=1)
        fields = feed.plan.split(arrays, n_steps)
        steps = [map(_merged, views) if feed.merges_axes else views for views in fields.values()]
        self._names = tuple(fields)
        self._steps = zip(*(map(torch.from_numpy, views if lent else map(np.copy, views)) for views in steps))
        self._epoch, self._step = position
        self._first, self._end = position.step, position.step + n_steps
        now = time.monotonic()
        self._totals["wait_seconds"] += now - started
        if self._connection is not connection:
            self._monitor.begin(now, self.stats())
        elif self._monitor.is_due(now):
            self._monitor.review(now, self.stats())

    def _take_run(
        self, deployment: Deployment, position: Position, deadline: float
    ) -> tuple[dict[str, Array], int, bool]:
        while True:
            try:
                connection = self._connection or self._connect(deployment, deadline)
                return connection.take(position, deadline)
            except ChannelLostError as error:
                if self._connection is None:  # closed meanwhile
                    raise
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{error} again and again, for longer than the loader's timeout") from error
            self._totals["restarts"] += 1
            # The old connection is closed last, so that the surviving actors keep their indexes.
            with contextlib.closing(connection):
                self._connect(deployment, deadline)

    def _connect(self, deployment: Deployment, deadline: float) -> Connection:
        self._connection = Connection(self._feed, deployment, self._totals)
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
            self._monitor.publish(self.stats())


def _merged(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
