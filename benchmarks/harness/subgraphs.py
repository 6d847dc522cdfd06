"""How fast a loader gives subgraphs, and how large they are. PyG's batches and raykg's have the same fields."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.harness.scale import Scale
from benchmarks.harness.timing import Batch, endless, step_rate, touched

BATCH_SIZE = 512
FAN_OUTS = [15, 10]
_N_COUNTED = 50


class Subgraphs(NamedTuple):
    per_second: float
    nodes: float
    """In a batch, on average, as are the edges."""
    edges: float

    @classmethod
    def measure(cls, loader: Iterable[Batch], scale: Scale) -> Subgraphs:
        batches = touched(endless(loader), "edge_type")
        sizes = [(len(batch["n_id"]), len(batch["edge_type"])) for batch in itertools.islice(batches, _N_COUNTED)]
        return cls(step_rate(batches, scale), *map(statistics.fmean, zip(*sizes)))

    @property
    def seconds_per_edge(self) -> float:
        return 1 / (self.per_second * self.edges)
