"""What a dataset in memory and a store on disk have in common."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Dict, Protocol, Tuple, cast

import numpy as np
from numpy.typing import NDArray

from raykg import checks

if TYPE_CHECKING:  # Actors hold graphs, and do without torch and pyarrow.
    import torch

    from raykg.collation.sample_list import SampleList
    from raykg.ids.labels import Labels


SIDES = ("head", "tail")
TRIPLES_AT_A_TIME = 1 << 18

# Some triples, int32 [triple, 3] in global ids, and their values in some extra columns, each [triple].
TripleChunk = Tuple[NDArray[np.int32], Dict[str, NDArray[Any]]]


class WholeGraph(Protocol):
    """A graph in global ids and in input order, whatever its sharding. `KGDataset` and `Store` are both one.

    A dataset and any store of it give equal arrays. All arrays are read-only, and an unknown split, column or side is
    a `ValueError`.
    """

    @property
    def n_entity(self) -> int:
        """Entity ids run from 0 to below this."""

    @property
    def n_relation_type(self) -> int:
        """Relation ids run from 0 to below this."""

    @property
    def entity_dict(self) -> Labels | None:
        """Entity labels by id, or None."""

    @property
    def relation_dict(self) -> Labels | None:
        """Relation labels by id, or None."""

    @property
    def entity_types(self) -> NDArray[np.int32] | None:
        """int32 [entity]: each entity's type, or None without types."""

    @property
    def type_dict(self) -> Labels | None:
        """The names of the types in `entity_types`, by id, or None without types."""

    @property
    def type_offsets(self) -> dict[str, int] | None:
        """Each type's first id, or None unless the types are contiguous ranges of ids."""

    @property
    def splits(self) -> dict[str, int]:
        """The number of triples in each split."""

    @property
    def extra_dtypes(self) -> dict[str, np.dtype[Any]]:
        """The dtype of each extra column. Every split has every column."""

    @property
    def extra_dict(self) -> Mapping[str, Labels]:
        """For each extra column that holds ids, the values that they stand for."""

    @property
    def has_time(self) -> bool:
        """Whether the extra column "time" holds ticks, by which rows are earlier and later."""

    @property
    def time_unit(self) -> str | None:
        """If the ticks are dates, what they count from 1970-01-01 UTC: "D", "s" or "us". Otherwise None."""

    @property
    def features(self) -> Mapping[str, NDArray[Any]]:
        """Each feature by name, contiguous [entity, ...]."""

    @property
    def false_triples(self) -> Mapping[str, NDArray[np.int32]]:
        """For some splits, int32 [triple, 3]: the triples that are known to be false."""

    def entities_of(self, type: str) -> NDArray[np.int64]:
        """Returns the ids of the entities of the type with this name, ascending."""

    def count_duplicates(self, split: str) -> int:
        """Counts a split's triples that repeat an earlier one, extra columns included."""

    def read_triples(self, split: str) -> NDArray[np.int32]:
        """Returns a split as contiguous int32 [triple, 3]: head, relation, tail."""

    def read_column(self, split: str, name: str) -> NDArray[Any]:
        """Returns an extra column of a split, contiguous [triple]."""

    def read_candidates(self, split: str, side: str) -> NDArray[np.int32] | None:
        """Returns int32 [1 or triple, candidate] to rank the "head" or "tail" against, or None if none are given."""

    def iter_triples(self, split: str, columns: Sequence[str] = ()) -> Iterator[TripleChunk]:
        """Yields every triple of a split once, with the named extra columns, in chunks and in no particular order."""


def checked_columns(graph: WholeGraph, names: Sequence[str], argument: str = "columns") -> list[str]:
    """Returns `names` once each is seen to be an extra column of `graph`. Errors call them `argument`."""
    if isinstance(names, str):
        raise TypeError(f"{argument} must be a list of names, such as [{names!r}], not a str")
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names, or () for none, not {names!r}")
    names = list(names)
    if names and not graph.extra_dtypes:
        raise ValueError(f"the graph has no extra columns, so none called {names[0]!r}; keep them with read(extra=...)")
    return [checks.choice(f"a name in {argument}", name, graph.extra_dtypes) for name in names]


def check_has_time(graph: WholeGraph, needed_by: str) -> None:
    """Raises a `ValueError` unless the graph has a time. `needed_by` is the option or method that needs one."""
    if not graph.has_time:
        kept = " Its column 'time' came from extra=, so it has no order." if "time" in graph.extra_dtypes else ""
        raise ValueError(f"{needed_by} needs a graph with a time.{kept} Name the column with time= when reading it")


def listed_splits(graph: WholeGraph, names: str | Sequence[str], argument: str) -> list[str]:
    """Returns one split's name, or several in their order, as a list. Errors call them `argument`."""
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, (list, tuple)):
        raise TypeError(f"{argument} must be a split's name or a list of names, not {names!r}")
    listed = [checks.choice(argument, name, graph.splits) for name in listed]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"{argument} must name at least one split, and none twice, not {names!r}")
    return listed


def history_splits(graph: WholeGraph, split: str) -> list[str]:
    """Returns the splits whose earlier rows a split's own may know: itself and those before it, or else train."""
    usual = ["train", "valid", "test"]
    names = [name for name in usual[: usual.index(split) + 1 if split in usual else 1] if name in graph.splits]
    if not names:
        raise ValueError(f"the history of {split!r} is the split 'train', which the graph lacks")
    return names


def summary(graph: WholeGraph, features: Collection[str], *more: str) -> str:
    """Returns the counts, columns and features of a graph for its repr, with `more` before the triples."""
    types = "" if graph.type_dict is None else f" of {len(graph.type_dict):,} types"
    sizes = ", ".join(f"{split!r}: {size:,}" for split, size in graph.splits.items())
    columns = [f"extra {list(graph.extra_dtypes)}"] if graph.extra_dtypes else []
    columns += [f"features {list(features)}"] if features else []
    counts = f"{graph.n_entity:,} entities{types}, {graph.n_relation_type:,} relations"
    return ", ".join([counts, *more, f"triples {{{sizes}}}", *columns])


# For each graph and split, the history's triples and times, in order of time. Kept here, they are never pickled.
_IN_ORDER: weakref.WeakKeyDictionary[Any, dict[str, tuple[NDArray[Any], NDArray[Any]]]] = weakref.WeakKeyDictionary()


class GraphMethods:
    """The methods that `KGDataset` and `Store` share, which need only what a `WholeGraph` has."""

    def entities_of(self, type: str) -> NDArray[np.int64]:
        """Returns the ids of the entities of the type with this name, ascending. An unknown name is a `ValueError`."""
        graph = cast(WholeGraph, self)
        names = graph.type_dict
        if names is None:
            raise ValueError(f"the graph has no entity types, so none called {type!r}; read it with entity_types")
        return np.flatnonzero(graph.entity_types == names.index(checks.choice("the type", type, names)))

    def edges(self, split: str | Sequence[str] = "train") -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a whole split as edges, for a model that passes messages over all of them.

        Args:
            split: A split's name, or a list of names, whose T triples are joined in that order.

        Returns:
            `edge_index`, int64 [2, 2T], with the sources and the destinations; and `edge_type`, int64 [2T]. Edge i is
            triple i, from head to tail. Edge T + i is its inverse, whose type is higher by `n_relation_type`.
        """
        import torch

        graph = cast(WholeGraph, self)
        triples = [graph.read_triples(name) for name in listed_splits(graph, split, "split")]
        head, relation, tail = np.concatenate(triples, dtype=np.int64).T
        edge_index = np.concatenate([head, tail, tail, head]).reshape(2, -1)
        edge_type = np.concatenate([relation, relation + graph.n_relation_type])
        return torch.from_numpy(edge_index), torch.from_numpy(edge_type)

    def history(self, split: str, before: Any, window: float | None = None) -> SampleList:
        """Returns the rows with `before - window <= time < before`. The first call for a split sorts its history.

        Args:
            split: Whose history to search: train's is train, valid's is train and valid, and test's is all three. Any
                other split's is train.
            before: A tick, or a date as text or `datetime`.
            window: A number of ticks. By default, the whole past.

        Returns:
            `head`, `relation`, `tail` and `time`, each [row], in order of time and then of row.

        Raises:
            ValueError: The graph has no time, or `before` is a date that its `time_unit` cannot hold.
        """
        import torch

        from raykg.collation.fields import assemble
        from raykg.collation.sample_list import SampleList
        from raykg.ids.times import TIME, as_ticks, checked_window

        graph = cast(WholeGraph, self)
        check_has_time(graph, "history")
        end = as_ticks("before", before, graph.time_unit)
        if end.size != 1:
            raise ValueError(f"before must be one time, such as batch.time[0], not {end.size} of them")
        known = _IN_ORDER.setdefault(self, {})
        if checks.choice("split", split, graph.splits) not in known:
            known[split] = _in_order_of_time(graph, history_splits(graph, split))
        triples, times = known[split]
        reach = checked_window(window, np.result_type(times.dtype, end.dtype))
        rows = slice(0 if window is None else _n_before(times, end.item() - reach), _n_before(times, end.item()))
        fields = *triples[rows].T.astype(np.int64, order="C"), times[rows].copy()
        return assemble(SampleList, zip(("head", "relation", "tail", TIME), map(torch.from_numpy, fields)), {})


def _in_order_of_time(graph: WholeGraph, splits: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    parts = [(graph.read_triples(split), graph.read_column(split, "time")) for split in splits]
    triples, times = map(np.concatenate, zip(*parts)) if parts[1:] else parts[0]
    if (times[1:] >= times[:-1]).all():
        return triples, times
    order = time_order(times)
    return triples.take(order, axis=0), times.take(order)


def time_order(times: NDArray[Any]) -> NDArray[np.int64]:
    """Returns the rows in order of time, and then of row."""
    if times.dtype.kind == "i" and len(times) and int(times.max()) - int(times.min()) < 2**16:
        times = times.astype(np.uint16) - times.min().astype(np.uint16)  # NumPy sorts 16 bits by radix, in linear time.
    return np.argsort(times, kind="stable")


def _n_before(times: NDArray[Any], limit: float) -> int:
    """The limit takes the times' dtype, or else NumPy would convert all of them to its own."""
    if times.dtype.kind == "i":
        limit = min(max(math.ceil(limit), -(2**63)), 2**63 - 1)
    return int(times.searchsorted(times.dtype.type(limit)))
