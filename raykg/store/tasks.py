"""Running one function over many items as Ray tasks."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_WAITING = 2048  # enough for an autoscaler to see the demand
_CANCEL_SECONDS = 10


def map_where_possible(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On Ray if this process is connected to it, and else here, one item at a time."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return [function(item) for item in items]
    # Trainers may have reserved every CPU, so these tasks reserve none, and keep their own number down instead.
    window = max(int(sys.modules["ray"].cluster_resources().get("CPU", 0)), 1)
    results = dict(as_completed(function, items, window, num_cpus=0, scheduling_strategy="SPREAD"))
    return [results[place] for place in range(len(items))]


def as_completed(
    function: Callable[[T], R], items: Sequence[T], window: int = _MAX_WAITING, **options: Any
) -> Iterator[tuple[int, R]]:
    """Each item's place and result. Ray repeats a task whose worker dies, so `function` must be safe to repeat.

    A task's ValueError or OSError is raised as it was. However the iteration ends, no task is left running.
    """
    import ray

    task: Any = ray.remote(_call).options(**options)
    shared, waiting = ray.put(function), enumerate(items)
    running: dict[Any, int] = {}
    try:
        while True:
            for place, item in itertools.islice(waiting, window - len(running)):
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
        # Ctrl-C at a terminal also ends a local Ray, and the reason for stopping matters more than that.
        with contextlib.suppress(Exception):
            for reference in running:
                ray.cancel(reference, force=True)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=_CANCEL_SECONDS)


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)
