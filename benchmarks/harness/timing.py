"""Timing. raykg and its peers are measured by the same functions."""

from __future__ import annotations

import itertools
import mmap
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

import raykg
from benchmarks.harness.scale import Scale

T = TypeVar("T")
Batch = Mapping[str, torch.Tensor]


def seconds_for(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def typical(reading: Callable[[], float], scale: Scale) -> float:
    """The median of a few readings, after one that is thrown away to warm up."""
    reading()
    return statistics.median(reading() for _ in range(scale.repeats))


def pace_of(steps: Iterator[object], seconds: float) -> float:
    """Steps a second, over at least `seconds`."""
    started, count = time.perf_counter(), 0
    while True:
        next(steps)
        count += 1
        elapsed = time.perf_counter() - started
        if elapsed >= seconds:
            return count / elapsed


def step_rate(steps: Iterator[object], scale: Scale) -> float:
    next(steps)  # starts workers and loads kernels, which can take longer than the warm-up
    return typical(lambda: pace_of(steps, scale.window), scale)


def endless(epoch: Iterable[T]) -> Iterator[T]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))


def touched(batches: Iterable[Batch], field: str) -> Iterator[Batch]:
    """Reads every page of one field, so that no loader gains by handing out memory that is not mapped yet."""
    for batch in batches:
        values = batch[field].numpy().ravel()
        values[:: mmap.PAGESIZE // values.itemsize].sum()
        yield batch


def triple_rate(loader: raykg.Loader, scale: Scale) -> float:
    """Real triples a second: rows that only pad a partition do not count."""
    return step_rate(touched(endless(loader), "negative"), scale) * mean_per_step(loader, "triples")


def mean_per_step(loader: raykg.Loader, counter: str) -> float:
    stats = loader.stats()
    return float(stats[counter] / stats["steps"])


def torch_step_rate(dataset: Any, field: str, scale: Scale, **options: Any) -> float:
    """Batches a second from a torch DataLoader, at the better of 0 and 2 workers."""
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loaders = (DataLoader(dataset, **settings) for settings in (options, {**options, **workers}))
    return max(step_rate(touched(endless(loader), field), scale) for loader in loaders)


def numpy_step_rate(step: Callable[[int, np.random.Generator], Batch], field: str, scale: Scale) -> float:
    """Steps a second from a function of a step's number and a generator, at the better of 1 and 2 threads.

    NumPy releases the GIL, and unlike a DataLoader's processes, threads hand a batch over without copying it.
    """
    alone = step_rate(touched(map(step, itertools.count(), itertools.repeat(_fastest_generator(0))), field), scale)
    with ThreadPoolExecutor(2) as threads:
        return max(alone, step_rate(touched(_made_ahead(step, threads), field), scale))


def _made_ahead(
    step: Callable[[int, np.random.Generator], Batch], threads: Executor, depth: int = 5
) -> Iterator[Batch]:
    generators = [_fastest_generator(seed) for seed in range(depth)]  # one for each step under way
    under_way = deque(threads.submit(step, number, rng) for number, rng in enumerate(generators))
    for number in itertools.count(depth):
        batch = under_way.popleft().result()
        under_way.append(threads.submit(step, number, generators[number % depth]))
        yield batch


def _fastest_generator(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))
