"""Negatives that each row draws uniformly from a pool of its own."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.plain.graph import derive
from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.negatives.distribution import REPLACED, Distribution, Drawer, as_array, replaced_entities
from raykg.batches.plain.served import Pools, ServedRows, group_into_pools, relation_pool
from raykg.kernels.bulk_draws import draw_from_pools
from raykg.kernels.kernel import Array
from raykg_actors.derived import Derived


class SameType(Distribution):
    """Draws uniformly from the entities that have the replaced entity's type. The graph must have entity types.

    Args:
        n: How many to draw for each row.
    """

    def __init__(self, n: int) -> None:
        super().__init__(n)

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        if served.entity_types is None:
            raise ValueError(
                "SameType needs entity types, and the graph has none. Give KGDataset.read entity_types, or use "
                "SameRelation, which needs none"
            )
        return _TypeDrawer(derive(_type_pools, served.entity_types), served.entity_types)


class SameRelation(Distribution):
    """Draws uniformly from the distinct entities that the served rows have on the replaced side of the row's relation.

    Args:
        n: How many to draw for each row.
    """

    def __init__(self, n: int) -> None:
        super().__init__(n)

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        return _RelationDrawer(served.relation_pools, served.n_relation)


class FromTable(Distribution):
    """Draws uniformly from a row of a table of candidates, such as hard negatives that the model has found.

    Args:
        n: How many to draw for each row.
        table: Entity ids, [entity or triple, candidate], as an array or a tensor. A loader copies it.
        by: "entity" takes the replaced entity's row. "triple" takes the row `triple_idx`, so with inverses the table
            has two rows for each triple.
    """

    has_log_prob = False

    def __init__(self, n: int, table: Any, by: str = "entity") -> None:
        super().__init__(n)
        self.table, self.by = table, checks.choice("by", by, ("entity", "triple"))

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        n_rows, name = served.n_entity if self.by == "entity" else served.n_rows, f"the table by {self.by}"
        table = checks.ids(name, as_array(name, self.table), (n_rows, "candidate"), served.n_entity)
        checks.integer("the number of candidates in the table", table.shape[1], 1, checks.MAX_ID)
        return _TableDrawer(table, REPLACED if self.by == "entity" else ())

    def settings(self) -> dict[str, Any]:
        """Not the table itself: a run that resumes may well find its hard negatives anew."""
        return {"by": self.by}


def _type_pools(types: Array) -> Pools:
    return group_into_pools(types, int(types.max()) + 1)


@dataclass(frozen=True)
class _PoolDrawer(Drawer):
    pools: Derived[Pools]

    @abstractmethod
    def _pool_of_rows(self, work: PlainWork) -> Array: ...

    def _ranges(self, work: PlainWork) -> tuple[Array, Array]:
        starts, pool = self.pools.get().starts, self._pool_of_rows(work)
        return starts[pool], starts[pool + 1] - starts[pool]

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        members = checks.frozen(self.pools.get().members)
        draw_from_pools(out, work.key("negatives", place), work.numbers, *self._ranges(work), members)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return np.asarray(-np.log(self._ranges(work)[1])[..., None])


@dataclass(frozen=True)
class _TypeDrawer(_PoolDrawer):
    types: Derived[Array]
    reads = REPLACED

    def _pool_of_rows(self, work: PlainWork) -> Array:
        return self.types.get().take(replaced_entities(work))


@dataclass(frozen=True)
class _RelationDrawer(_PoolDrawer):
    n_relation: int
    reads = ("relation", "corrupt_head")

    def _pool_of_rows(self, work: PlainWork) -> Array:
        return relation_pool(work.read("relation"), work.read("corrupt_head"), self.n_relation)


@dataclass(frozen=True, eq=False)
class _TableDrawer(Drawer):
    table: Array
    reads: tuple[str, ...] = ()

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        rows, width = (replaced_entities(work) if self.reads else work.rows).astype(np.int64), self.table.shape[1]
        members, widths = checks.frozen(self.table.reshape(-1)), np.full_like(rows, width)
        draw_from_pools(out, work.key("negatives", place), work.numbers, rows * width, widths, members)
