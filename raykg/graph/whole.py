"""What a dataset in memory and a store on disk have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Dict, Protocol, Tuple

import numpy as np
from numpy.typing import NDArray

from raykg import checks

if TYPE_CHECKING:  # Labels bring pyarrow, which actors can do without.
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


def entities_of(graph: WholeGraph, entity_type: str) -> NDArray[np.int64]:
    """Returns the ids of the entities whose type has this name, ascending."""
    names = graph.type_dict
    if names is None:
        raise ValueError(f"the graph has no entity types, so none called {entity_type!r}; read it with entity_types")
    return np.flatnonzero(graph.entity_types == names.index(checks.choice("the type", entity_type, names)))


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
