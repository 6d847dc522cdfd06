"""Running one function over many items as Ray tasks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE_SECONDS = 10


def map_where_possible(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On Ray if this process is connected to it, and else here, one item at a time."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return [function(item) for item in items]
    # Trainers may have reserved every CPU, so these tasks reserve none, and keep their own number down instead.
    results = dict(as_completed(function, items, per_cpu=1, num_cpus=0, scheduling_strategy="SPREAD"))
    return [results[place] for place in range(len(items))]


def as_completed(
    function: Callable[[T], R], items: Sequence[T], per_cpu: int = 2, **options: Any
) -> Iterator[tuple[int, R]]:
    """Each item's place and result. Ray repeats a task whose worker dies, so `function` must be safe to repeat.

    `per_cpu` tasks are under way for each of the cluster's CPUs; those that must wait make an autoscaler add nodes.
    A task's ValueError or OSError is raised as it was, once the others under way have had a moment to end.
    """
    import ray

    task: Any = ray.remote(_call).options(**options)
    shared, waiting = ray.put(function), enumerate(items)
    running: dict[Any, int] = {}
    try:
        while True:
            for place, item in itertools.islice(waiting, max(per_cpu * _count_cpus() - len(running), 0)):
                running[task.remote(shared, item)] = place
            if not running:
                return
            (done,), _ = ray.wait(list(running))
            yield running.pop(done), ray.get(done)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, (ValueError, OSError)):
            raise error.cause from error
        raise
    finally:
        # Not ray.cancel, which can abort this process if the task finishes at that moment (Ray 2.61).
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_PATIENCE_SECONDS)


def _count_cpus() -> int:
    return max(int(sys.modules["ray"].cluster_resources().get("CPU", 0)), 1)


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)
