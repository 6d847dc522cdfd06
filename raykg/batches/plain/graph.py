"""A whole graph as plain stages get it: as arrays that are built once, and then mapped once on each node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raykg import checks
from raykg.graph.digest import digest
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array
from raykg.local_ray import ensure_ray
from raykg_actors.derived import Derived
from raykg_actors.forks import ray_was_inherited

T = TypeVar("T")


class Split(NamedTuple):
    """One split's arrays, which are read only if a stage needs them."""

    n_triple: int
    triples: Derived[Array]
    columns: dict[str, Derived[Array]]


class SharedGraph:
    """With `uses_tasks`, Ray tasks read the graph and build its indexes, so that this process never holds them."""

    def __init__(self, graph: WholeGraph, uses_tasks: bool) -> None:
        self.graph, self.uses_tasks = graph, uses_tasks
        self._splits: dict[str, Split] = {}

    def split(self, name: str, argument: str = "split") -> Split:
        graph, in_task = self.graph, self.uses_tasks
        if checks.choice(argument, name, graph.splits) not in self._splits:
            columns = {each: Derived(graph.read_column, name, each, in_task=in_task) for each in graph.extra_dtypes}
            self._splits[name] = Split(graph.splits[name], Derived(graph.read_triples, name, in_task=in_task), columns)
        return self._splits[name]

    def splits(self, names: str | Iterable[str], argument: str) -> list[Split]:
        """`names` is one split's name, several, or "all"."""
        if isinstance(names, str):
            names = self.graph.splits if names == "all" and "all" not in self.graph.splits else [names]
        elif not isinstance(names, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"{argument} must name splits of the graph, as 'train', ['train', 'valid'] and 'all' do, "
                f"not be a {type(names).__name__}"
            )
        if not names:
            raise ValueError(f"{argument} must name at least one split, or be None")
        return [self.split(name, argument) for name in sorted(set(names))]

    def entity_types(self) -> Derived[Array] | None:
        if self.graph.type_dict is None:
            return None
        return Derived(getattr, self.graph, "entity_types", in_task=self.uses_tasks)


def derive(function: Callable[..., T], *arguments: Any) -> Derived[T]:
    """A value that is built in a task if the graph's arrays among its `arguments` are."""
    return Derived(function, *arguments, in_task=any(getattr(each, "in_task", False) for each in arguments))


def compute(function: Callable[..., T], *arguments: Any) -> T:
    """The same, for a small value that this process needs now."""
    derived = derive(function, *arguments)
    if not derived.in_task or ray_was_inherited():
        return derived.get()

    ensure_ray()
    import ray

    from raykg_actors.parcels import build

    value: T = ray.get(build(derived))
    return value


def digest_of(splits: Sequence[Split], columns: Sequence[str] = ()) -> str:
    """A hash of the splits' triples and of some of their columns. It is the same for a dataset and its stores."""
    arrays = [array for split in splits for array in (split.triples, *(split.columns[name] for name in columns))]
    return digest(np.array([compute(digest, array) for array in arrays], "S"))
