"""Shuffled positives from Ray Data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from benchmarks.harness.timing import Batch
from raykg.kernels.kernel import Array

_BLOCKS = 16
_BUFFERED_BATCHES = 4


def ray_data_epochs(triples: Array, batch_size: int) -> dict[str, Callable[[], Iterable[Batch]]]:
    """For each way to shuffle, a function that gives an epoch. The triples are in the object store beforehand."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    names = ["head", "relation", "tail"]
    data = ray.data.from_arrow([pa.table(list(block.T), names) for block in np.array_split(triples, _BLOCKS)])
    return {
        "`random_shuffle`": lambda: data.random_shuffle().iter_torch_batches(batch_size=batch_size),
        "shuffled blocks and a buffer": lambda: data.randomize_block_order().iter_torch_batches(
            batch_size=batch_size, local_shuffle_buffer_size=_BUFFERED_BATCHES * batch_size
        ),
    }
