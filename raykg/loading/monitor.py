"""Watching a stream: its statistics as Ray metrics, and one warning if it keeps its trainer waiting."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from raykg.loading.handle import Handle
from raykg_actors.forks import ray_is_usable, ray_was_inherited
from raykg_actors.hosts import OBJECT_STORE

WINDOW_SECONDS = 10.0
_TOO_MUCH_WAITING = 0.3
_LEVELS = ("ring_slots", "ring_bytes", "ring_filled", "padding_share")


class Monitor:
    """Looks at a stream once a window. Times are by `time.monotonic`."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self._warned = handle, False
        self._start, self._waited = math.inf, 0.0
        self._metrics: dict[str, Any] = {}
        self._counted: dict[str, float] = {}

    def is_due(self, now: float) -> bool:
        """Whether the window has ended."""
        return now - self._start >= WINDOW_SECONDS

    def begin(self, now: float, stats: Mapping[str, Any]) -> None:
        """Starts a window. The wait for actors to start, and for kernels to compile, falls before one."""
        self._start, self._waited = now, stats["wait_seconds"]
        self.publish(stats)

    def review(self, now: float, stats: Mapping[str, Any]) -> None:
        """Ends a window, and starts the next."""
        seconds, waited = now - self._start, stats["wait_seconds"] - self._waited
        self.begin(now, stats)
        if waited > _TOO_MUCH_WAITING * seconds and not self._warned:
            self._warned = True
            warnings.warn(
                f"the trainer waited for data during {waited / seconds:.0%} of the last {seconds:.0f} s. "
                + self._remedy(stats["transports"]),
                stacklevel=1,
            )

    def _remedy(self, transports: Mapping[int, str]) -> str:
        if self.handle.user_code:
            return "Your own sampling code runs in the trainer's process; speed it up, or use a built-in sampler"
        if ray_was_inherited():
            return "A forked process makes its own batches; start it with 'spawn', so that it can use actors"
        if not transports:
            return "Batches are made in the trainer's process; raise num_actors, so that they are made ahead"
        if OBJECT_STORE in transports.values():
            return "Some batches come through the object store; place the actors on the trainer's node, or add actors"
        return "Raise num_actors if CPUs are free, or ask for less: fewer fields, or shared negatives"

    def publish(self, stats: Mapping[str, Any]) -> None:
        """Updates the metrics that Ray's agent serves to Prometheus, if this process is connected to Ray."""
        if not ray_is_usable():
            return
        from ray.util.metrics import Counter, Gauge

        shards = self.handle.shards
        tags = {"batches": self.handle.layout.kind, "shards": f"{shards[0]}-{shards[-1]}"}
        for name in stats.keys() - {"transports"}:
            if name not in self._metrics:
                kind = Gauge if name in _LEVELS else Counter
                self._metrics[name] = kind(f"raykg_{name}", f"Loader.stats()[{name!r}]", tag_keys=tuple(tags))
            if name in _LEVELS:
                self._metrics[name].set(stats[name], tags)
            elif stats[name] > self._counted.get(name, 0):
                self._metrics[name].inc(stats[name] - self._counted.get(name, 0), tags)
                self._counted[name] = stats[name]
