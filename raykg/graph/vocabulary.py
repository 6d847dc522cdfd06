"""What a graph's ids stand for, without its triples. Nothing is loaded until some process needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from raykg.graph.entity_types import EntityTypes
from raykg.graph.labels import ColumnLabels, Labels
from raykg.graph.sharding import Sharding
from raykg.readers.interface import extra_column

T = TypeVar("T")

ENTITIES, RELATIONS = "entity", "relation"


def constant(value: T) -> Callable[[], T]:
    """Returns a function that gives `value` and, unlike a lambda, can be pickled."""
    return partial(_same, value)


class IdSpace(NamedTuple):
    """The ids of the entities, of the relations or of one extra column, which run from 0 to below `size`."""

    size: int
    parts: Sequence[Callable[[], pa.Array]] = ()
    """Functions that each load a run of the labels, in order of id. Ids without labels have none."""

    @classmethod
    def of(cls, size: int, labels: Labels | None) -> IdSpace:
        """Returns the ids of labels that are in memory."""
        return cls(size, () if labels is None else [constant(labels.to_arrow())])

    def load(self) -> pa.ChunkedArray:
        """Loads all the labels."""
        return pa.chunked_array([load() for load in self.parts])

    def labels(self) -> Labels | None:
        """Loads the labels of entities or relations, or returns None if there are none."""
        return Labels(self.load()) if self.parts else None

    def look_up(self, ids: Sequence[int]) -> dict[int, Any]:
        """Returns the labels of a few ids, holding one part at a time. Without labels, the dict is empty."""
        found, first = {}, 0
        for part in (load() for load in self.parts):
            found.update({each: part[each - first].as_py() for each in ids if 0 <= each - first < len(part)})
            first += len(part)
        return found


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """The ids of a dataset or a store, for a later graph to keep. It pickles, and only a dataset's is large."""

    spaces: Mapping[str, IdSpace]
    """Under `ENTITIES`, `RELATIONS`, and the `extra_column` of each column that holds ids."""
    load_types: Callable[[], EntityTypes | None]
    sharding: Sharding | None = None
    """A store's sharding."""

    def extra_dict(self, names: Sequence[str]) -> dict[str, Labels]:
        """Loads the values of those of the named columns that hold ids."""
        spaces = {name: self.spaces.get(extra_column(name)) for name in names}
        return {name: ColumnLabels(space.load()) for name, space in spaces.items() if space}

    def column_type(self, name: str) -> pa.DataType | None:
        """Returns the type of a column's values, or None unless there is such a column and it holds ids."""
        space = self.spaces.get(extra_column(name))
        return space and space.parts[0]().type

    def __repr__(self) -> str:
        return f"<Vocabulary: {', '.join(f'{space.size:,} {kind} ids' for kind, space in self.spaces.items())}>"


def _same(value: T) -> T:
    return value
