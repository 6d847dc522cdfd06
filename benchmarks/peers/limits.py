"""What memory allows, on all cores, to code that does nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness.machine import core_count
from benchmarks.harness.scale import Scale
from benchmarks.harness.timing import step_rate
from raykg.kernels.kernel import Array, kernel
from raykg.kernels.positives import LOOK_AHEAD, prefetch_triple

_FILLED_BYTES = 512 << 20  # far more than any cache, as a ring is


def fill_bandwidth(scale: Scale) -> float:
    """Bytes a second."""
    parts = np.empty((core_count(), scale.of(_FILLED_BYTES) // core_count() // 4), np.int32)
    return parts.nbytes * _rate_on_all_cores(lambda core: _fill(parts[core]), scale)


def gather_rate(triples: Array, scale: Scale) -> float:
    """Triples a second, copied from rows that were drawn beforehand."""
    shape = core_count(), len(triples) // core_count()
    rows = np.random.default_rng(0).integers(len(triples), size=shape, dtype=np.uint32)
    out = np.empty((*shape, 3), np.int32)
    return rows.size * _rate_on_all_cores(lambda core: _gather(triples, rows[core], out[core]), scale)


def _rate_on_all_cores(task: Callable[[int], None], scale: Scale) -> float:
    cores = range(core_count())
    with ThreadPoolExecutor(len(cores)) as threads:
        return step_rate((list(threads.map(task, cores)) for _ in itertools.count()), scale)


@kernel
def _fill(out: Array) -> None:
    for i in range(len(out)):
        out[i] = i  # a constant could become a memset, which negatives cannot


@kernel
def _gather(triples: Array, rows: Array, out: Array) -> None:
    for i in range(len(rows)):
        prefetch_triple(np.int64(triples.ctypes.data), rows[min(i + LOOK_AHEAD, len(rows) - 1)])
        for column in range(3):
            out[i, column] = triples[rows[i], column]
