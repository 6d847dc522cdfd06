"""The rows that a plain loader serves, and facts about them, as arrays that are built once and mapped once a node."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raykg import checks
from raykg.caching import cached_property
from raykg.graph.shards import HEAD, RELATION, TAIL
from raykg.graph.whole import WholeGraph
from raykg.ids.hashing import digest
from raykg.kernels.answers import Answers
from raykg.kernels.kernel import Array
from raykg.local_ray import ensure_ray
from raykg.plain.layout import PlainLayout
from raykg_actors.forks import ray_was_inherited
from raykg_actors.shared_values import SharedValue, called

T = TypeVar("T")


class Split(NamedTuple):
    """One split's arrays, which are read only if a stage needs them."""

    n_triple: int
    triples: SharedValue[Array]
    columns: dict[str, SharedValue[Array]]


class SharedGraph:
    """A graph's arrays as shared values.

    Args:
        graph: A dataset or a store.
        on_node: All the processes of a machine that open this store map one copy of it and of its indexes.
        is_remote: With `on_node`: only actors and tasks build those copies, so that this process holds none.
    """

    def __init__(self, graph: WholeGraph, on_node: bool = False, is_remote: bool = False) -> None:
        self.graph, self.is_remote = graph, is_remote
        self._shared: Any = partial(SharedValue, scope=_code_version() if on_node else "", is_remote=is_remote)
        self._splits: dict[str, Split] = {}

    def split(self, name: str, argument: str = "split") -> Split:
        graph = self.graph
        if checks.choice(argument, name, graph.splits) not in self._splits:
            columns = {each: self._shared(graph.read_column, name, each) for each in graph.extra_dtypes}
            self._splits[name] = Split(graph.splits[name], self._shared(graph.read_triples, name), columns)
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

    def entity_types(self) -> SharedValue[Array] | None:
        return None if self.graph.type_dict is None else self._shared(getattr, self.graph, "entity_types")


@lru_cache(maxsize=None)
def _code_version() -> str:
    """Another raykg, this one after an edit, or another NumPy might lay its indexes out in another way."""
    package = Path(__file__).parents[1]
    return f"{sys.prefix} {package} {max((file.stat().st_mtime_ns for file in package.rglob('*.py')), default=0)}"


def _any_remote(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, SharedValue) and each.is_remote for each in arguments)


def derive(function: Callable[..., T], *arguments: Any) -> SharedValue[T]:
    """`function(*arguments)`, worked out when first needed. It is remote if any argument is."""
    return SharedValue(function, *arguments, is_remote=_any_remote(arguments))


def compute(function: Callable[..., T], *arguments: Any) -> T:
    """Returns a small `function(*arguments)` now, from a Ray task if any argument is remote."""
    if not _any_remote(arguments) or ray_was_inherited():
        return called(function, arguments)
    ensure_ray()
    from raykg_actors.parcels import called_in_task

    value: T = called_in_task(function, arguments)
    return value


def _arrays_of(splits: Sequence[Split], columns: Sequence[str]) -> list[SharedValue[Array]]:
    return [array for split in splits for array in (split.triples, *(split.columns[name] for name in columns))]


class DataDigests:
    """For each name, a hash of some splits and of some of their columns, worked out when first needed.

    They are the same for a dataset and its stores.
    """

    def __init__(self, parts: dict[str, tuple[Sequence[Split], Sequence[str]]]) -> None:
        self._parts = parts

    @cached_property
    def values(self) -> dict[str, str]:
        digest_once = lru_cache(maxsize=None)(partial(compute, digest))  # the parts mostly have the same arrays
        digests = {name: list(map(digest_once, _arrays_of(*part))) for name, part in self._parts.items() if part[0]}
        values = {name: digest(np.array(each, "S")) for name, each in digests.items()}
        self._parts = {}  # so that a copy need not carry the splits
        return values


_ROWS_AT_A_TIME = 1 << 24


class Pools(NamedTuple):
    """Pool p has the entities `members[starts[p] : starts[p + 1]]`."""

    starts: Array
    """int64"""
    members: Array
    """int32"""


class Rows:
    """A split's T triples and, with `inverse`, the inverse of each: row T + i is (t, r + n_relation, h)."""

    def __init__(self, shared: SharedGraph, split: str, inverse: bool) -> None:
        graph = shared.graph
        self.split, self.inverse = shared.split(split), checks.flag("inverse", inverse)
        if not self.split.n_triple:
            raise ValueError(f"the split {split!r} has no triples")
        copies = 1 + self.inverse
        self.n_rows = checks.integer("the number of rows served", copies * self.split.n_triple, 1, checks.MAX_ID)
        self.n_entity, self.n_relation = graph.n_entity, graph.n_relation_type
        checks.integer("the number of relations, with any inverses", copies * self.n_relation, 0, checks.MAX_ID)
        self.dtypes = {name: dtype.name for name, dtype in graph.extra_dtypes.items()}
        self.entity_types = shared.entity_types()

    def settings(self, layout: PlainLayout) -> dict[str, Any]:
        """What every plain loader's fingerprint has."""
        order = {name: getattr(layout, name) for name in ("batch_size", "drop_last", "seed")}
        return {"n_entity": self.n_entity, "n_relation_type": self.n_relation, "inverse": self.inverse, **order}

    @cached_property
    def degrees(self) -> SharedValue[Array]:
        """int64 [2, entity]: how often each is a head, and how often a tail, in the split."""
        return derive(_degrees, self.split.triples, self.n_entity)

    @cached_property
    def relation_pools(self) -> SharedValue[Pools]:
        """Pool 2r has the distinct tails of relation r in the split, and pool 2r + 1 its distinct heads."""
        return derive(_relation_pools, self.split.triples, self.n_relation)


def relation_pool(relation: Array, is_head: Array | bool, n_relation: int) -> Array:
    """Which of `relation_pools` has that side of each relation. The heads of an inverse are the original's tails."""
    is_inverse = relation >= n_relation
    return np.asarray(2 * (relation.astype(np.int64) - n_relation * is_inverse) + (is_inverse ^ is_head))


def _degrees(triples: Array, n_entity: int) -> Array:
    degrees = np.zeros((2, n_entity), np.int64)
    for first in range(0, len(triples), _ROWS_AT_A_TIME):  # since bincount copies its input as int64
        for counts, end in zip(degrees, (HEAD, TAIL)):
            counts += np.bincount(triples[first : first + _ROWS_AT_A_TIME, end], minlength=n_entity)
    return degrees


def _relation_pools(triples: Array, n_relation: int) -> Pools:
    # Grouping by entity spreads the sorting evenly, however skewed the relations are.
    pools, members = [], []
    for is_head, end in enumerate((TAIL, HEAD)):
        pairs = Answers.of(triples[:, end].astype(np.int64) << 32, np.ascontiguousarray(triples[:, RELATION]))
        members.append(np.repeat((pairs.keys >> 32).astype(np.int32), np.diff(pairs.starts)))
        pools.append((2 * pairs.values.astype(np.int64) + is_head).astype(np.min_scalar_type(2 * n_relation)))
    return group_into_pools(np.concatenate(pools), 2 * n_relation, np.concatenate(members))


def group_into_pools(pools: Array, n_pools: int, members: Array | None = None) -> Pools:
    """Puts each of `members`, or each number from 0 on, into the pool that `pools` names for it, in their order."""
    order = np.argsort(pools.astype(np.min_scalar_type(n_pools)), kind="stable")  # by radix, up to 16 bits
    starts = np.concatenate([[0], np.bincount(pools.astype(np.int64), minlength=n_pools).cumsum()])
    return Pools(starts, order.astype(np.int32) if members is None else members[order])
