"""Entity types, which are either contiguous ranges of ids or, once a graph has grown, a type for each entity."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.graph.arguments import named
from raykg.graph.labels import Labels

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
