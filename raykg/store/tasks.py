"""Running one function over many items as Ray tasks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from raykg_actors import forks

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE_SECONDS = 10


def map_in_tasks(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results of `as_completed`, in order. The tasks reserve no CPU, since trainers may hold them all."""
    results = dict(as_completed(function, items, reserve_cpus=False))
    return [results[place] for place in range(len(items))]


def as_completed(function: Callable[[T], R], items: Sequence[T], reserve_cpus: bool = True) -> Iterator[tuple[int, R]]:
    """Each item's place and result. Ray repeats a task whose worker dies, so `function` must be safe to repeat.

    A process with no Ray of its own, such as a forked child, does the work itself, one item at a time.
    A task's ValueError or OSError is raised as it was, once the others under way have had a moment to end.
    """
    if not forks.ray_is_usable():
        yield from enumerate(map(function, items))
        return
    import ray

    # A task, an actor or a Tune trial may itself hold the CPUs that its tasks would wait for. Naming a scheduling
    # strategy keeps them out of its placement group.
    is_worker = getattr(ray.get_runtime_context().worker, "mode", None) == ray.WORKER_MODE
    reserves = reserve_cpus and not is_worker
    task: Any = ray.remote(_call).options(
        num_cpus=int(reserves), scheduling_strategy="DEFAULT" if reserves else "SPREAD"
    )

    def most_under_way() -> int:
        if reserve_cpus and is_worker:  # The caller's own CPU and the free ones, as many trials may do this at once.
            return 1 + int(ray.available_resources().get("CPU", 0))
        n_cpus = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        return 2 * n_cpus if reserves else n_cpus  # Tasks that must wait make an autoscaler add nodes.

    shared, waiting = ray.put(function), enumerate(items)
    running: dict[Any, int] = {}
    try:
        while True:
            for place, item in itertools.islice(waiting, max(most_under_way() - len(running), 0)):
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


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)
