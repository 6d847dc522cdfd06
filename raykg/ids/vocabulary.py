"""What a graph's ids stand for: labels, entity types and features. Nothing is loaded until some process needs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.ids.arguments import named
from raykg.ids.labels import ColumnLabels, Labels
from raykg.ids.sharding import Sharding
from raykg.readers.interface import extra_column

UNTYPED = ""  # the type of an entity that the input gives none, until a vocabulary has been asked


class EntityTypes(NamedTuple):
    """Exactly one of `offsets` and `scattered` is set, so types that are ranges take no memory for each entity."""

    names: list[str]
    offsets: dict[str, int] | None
    """Each type's first id, if the types are ranges."""
    scattered: NDArray[np.int32] | None
    """[entity]: each entity's type, if they are not."""

    @classmethod
    def of_ranges(cls, offsets: Mapping[str, int] | None) -> EntityTypes | None:
        """Returns the types that start at `offsets`, or None if there are none."""
        return cls(list(offsets), dict(offsets), None) if offsets else None

    @classmethod
    def of_entities(cls, types: NDArray[np.int32], names: list[str]) -> EntityTypes:
        """Returns the types given as int32 [entity], as ranges if they never descend."""
        if (types[1:] < types[:-1]).any():
            return cls(names, None, checks.frozen(types))
        return cls(names, dict(zip(names, types.searchsorted(np.arange(len(names), dtype=np.int32)).tolist())), None)

    def by_entity(self, n_entity: int) -> NDArray[np.int32]:
        """Returns int32 [entity]: each entity's type, as a place in `names`."""
        if self.scattered is not None:
            return self.scattered
        counts = np.diff([*(self.offsets or {}).values(), n_entity])
        return checks.frozen(np.repeat(np.arange(len(counts), dtype=np.int32), counts))


def checked_types(
    n_entity: int, type_offsets: Mapping[str, int] | None, entity_types: ArrayLike | None, names: Iterable[str] | None
) -> EntityTypes | None:
    """Returns the types that the arguments of `KGDataset` describe. `names` is its `type_dict`."""
    if entity_types is None:
        if names is not None:
            raise ValueError("type_dict names the types in entity_types, so pass that too")
        return None if type_offsets is None else EntityTypes.of_ranges(_checked_offsets(type_offsets, n_entity))
    if type_offsets is not None:
        raise ValueError("type_offsets and entity_types both give the entities' types; pass only one")
    listed = None if names is None else list(Labels(names, "type_dict"))
    if listed is not None and len(set(listed)) < len(listed):
        raise ValueError(f"type_dict must name each type once, not {listed}")
    types = checks.ids(
        "entity_types", entity_types, (n_entity,), max(n_entity, 2**16) if listed is None else len(listed)
    )
    return EntityTypes.of_entities(types, listed or [str(number) for number in range(types.max() + 1)])


def _checked_offsets(given: Mapping[str, int], n_entity: int) -> dict[str, int]:
    offsets = {
        name: checks.integer(f"type_offsets[{name!r}]", first, 0, n_entity)
        for name, first in named("type_offsets", given).items()
    }
    firsts = list(offsets.values())
    if firsts[:1] != [0] or firsts != sorted(firsts):
        raise ValueError(f"type_offsets must start at 0 and never descend, not {offsets}")
    return offsets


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


class Feature(NamedTuple):
    """An array with a row for each entity, as runs of rows that are loaded one at a time."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    runs: Sequence[tuple[Callable[[], NDArray[Any]], Callable[[], NDArray[Any]]]]
    """Functions that load each run's entities, with -1 for a row to leave out, and its rows. The last run counts."""
    filler: float | None = None
    """The value for the entities that no run has, if there are any."""
    array: NDArray[Any] | None = None
    """All of it, if it is in this process's memory already."""

    @classmethod
    def of(cls, array: NDArray[Any]) -> Feature:
        """Returns the feature that holds this read-only array."""
        return cls(array.dtype, array.shape, [(partial(np.arange, len(array)), constant(array))], array=array)

    def load(self) -> NDArray[Any]:
        """Returns the read-only array [entity, ...]."""
        return checks.owned(self.write(np.empty(self.shape, self.dtype))) if self.array is None else self.array

    def write(self, out: NDArray[Any]) -> NDArray[Any]:
        """Fills and returns `out`, which may be a mapped file."""
        if self.filler is not None:
            out[...] = self.filler
        for load_ids, load_rows in self.runs:
            ids = load_ids()
            rows = load_rows().reshape(len(ids), *self.shape[1:])
            wanted = ids >= 0 if ids.min() < 0 else slice(None)
            out[ids[wanted]] = rows[wanted]
        return out


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """The ids of a dataset or a store, for a later graph to keep. It pickles, and only a dataset's is large."""

    spaces: Mapping[str, IdSpace]
    """Under `ENTITIES`, `RELATIONS`, and the `extra_column` of each column that holds ids."""
    load_types: Callable[[], EntityTypes | None]
    sharding: Sharding | None = None
    """A store's sharding."""
    has_time: bool = False
    time_unit: str | None = None
    """As a graph has them."""
    features: Mapping[str, Feature] = field(default_factory=dict)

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
