"""Numbers as Ray metrics, which Ray's agent serves to Prometheus."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ray.util.metrics import Counter, Gauge


class Metrics:
    """Publishes each number as `raykg_<name>`: a gauge if it is among `levels`, and else a counter."""

    def __init__(self, levels: Collection[str], tags: Mapping[str, str]) -> None:
        self._levels, self._tags = levels, dict(tags)
        self._metrics: dict[str, Any] = {}
        self._counted: dict[str, float] = {}

    def publish(self, numbers: Mapping[str, float]) -> None:
        """Reports a loader's latest statistics to Ray."""
        for name, value in numbers.items():
            if name not in self._metrics:
                kind = Gauge if name in self._levels else Counter
                self._metrics[name] = kind(f"raykg_{name}", f"Loader.stats()[{name!r}]", tag_keys=tuple(self._tags))
            if name in self._levels:
                self._metrics[name].set(value, self._tags)
            elif value > self._counted.get(name, 0):
                self._metrics[name].inc(value - self._counted.get(name, 0), self._tags)
                self._counted[name] = value
