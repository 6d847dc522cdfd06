"""Timing. raykg and its peers are measured by the same functions."""

from __future__ import annotations

import itertools
import mmap
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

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
