"""Watching a stream: its statistics as Ray metrics, and one warning if it keeps its trainer waiting."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raykg.loading.feed import Feed
from raykg_actors.channels import OBJECT_STORE
from raykg_actors.forks import ray_is_usable, ray_was_inherited

if TYPE_CHECKING:
    from raykg_actors.metrics import Metrics

WINDOW_SECONDS = 10.0
_TOO_MUCH_WAITING = 0.3
_LEVELS = ("ring_slots", "ring_bytes", "ring_filled", "padding_share")


class Monitor:
    """Looks at a stream once a window. Times are by `time.monotonic`."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._warned = feed, False
        self._start, self._waited = math.inf, 0.0
        self._metrics: Metrics | None = None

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
        if self._feed.user_code:
            return "Your own sampling code runs in the trainer's process; speed it up, or use a built-in sampler"
        if ray_was_inherited():
            return "A forked process makes its own batches; start it with 'spawn', so that it can use actors"
        if not transports:
            return "Batches are made in the trainer's process; raise num_actors, so that they are made ahead"
        if OBJECT_STORE in transports.values():
            return "Some batches come through the object store; place the actors on the trainer's node, or add actors"
        return "Raise num_actors if CPUs are free, or ask for less: fewer fields, or shared negatives"

    def publish(self, stats: Mapping[str, Any]) -> None:
        """Updates the metrics, if this process is connected to Ray."""
        if not ray_is_usable():
            return
        if self._metrics is None:
            from raykg_actors.metrics import Metrics

            shards = self._feed.shards
            self._metrics = Metrics(_LEVELS, {"batches": self._feed.layout.kind, "shards": f"{shards[0]}-{shards[-1]}"})
        self._metrics.publish({name: value for name, value in stats.items() if name != "transports"})
