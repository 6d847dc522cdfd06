"""The distributions that plain batches draw negatives from."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raykg import checks
from raykg.ids.hashing import digest
from raykg.kernels.bulk_draws import draw_from_pools, draw_uniform
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import COIN_SIDES, alias_table, checked_weights, copy_ids, swap_for_aliases
from raykg.plain.layout import PlainWork
from raykg.plain.rows import Pools, Rows, derive, group_into_pools, relation_pool
from raykg.plain.triples import IDS
from raykg.plain.user_stages import UserCopy, as_array
from raykg_actors.shared_values import SharedValue

D = TypeVar("D", bound="Distribution")

# The fields that say which entity a row's negatives replace.
REPLACED = ("head", "tail", "corrupt_head")
_ID_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))


class Distribution(ABC):
    """A way to choose negatives. Give one, or a list of them, to `TripleLoader` as `negatives`.

    Attributes:
        n: How many negatives it draws for each row, for each group of rows, or for each batch.
        shared: Whether all the rows of a batch share them, in `shared_negative`.
        group: How many consecutive rows share them, in `group_negative`, or None.
    """

    group: int | None = None
    has_log_prob = True
    columns_per_row = 0
    """How many negatives it adds to `n` for each row of a batch."""
    reads: tuple[str, ...] = ()
    """The fields that `fill` reads."""

    def __init__(self, n: int, shared: bool = False, group: int | None = None) -> None:
        self.n = checks.integer(f"the n of {type(self).__name__}", n, 1, checks.MAX_ID)
        self.shared = checks.flag("shared", shared)
        self.group = None if group is None else checks.integer("group", group, 1, checks.MAX_ID)
        if self.shared and self.group:
            raise ValueError(
                "shared negatives are for the whole batch, and not for a group of rows; give one of the two"
            )

    @property
    def field(self) -> str:
        """The field that has its negatives."""
        return "shared_negative" if self.shared else "group_negative" if self.group else "negative"

    @abstractmethod
    def bind(self, rows: Rows, corrupt: str) -> Distribution:
        """Returns the copy that a loader of these `rows` sends to its actors, which has no tensors.

        It raises a ValueError if the rows do not suit the distribution.
        """

    @abstractmethod
    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        """A bound copy draws into contiguous `out`: [batch, row or group, negative], or [batch, negative] if shared.

        `place` is the distribution's place in the user's list, which keys its random stream.
        """

    def log_prob(self, work: PlainWork, ids: Array) -> Any:
        """The log of the chance of each of `ids`, in any shape that broadcasts to theirs."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What a saved position knows it by, beyond its repr, as JSON values."""
        return {}

    def _copy(self: D, **attributes: Any) -> D:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def __repr__(self) -> str:
        """Also a part of a loader's fingerprint, so it must not change."""
        sharing = f", group={self.group}" if self.group else ", shared=True" * self.shared
        return f"{type(self).__name__}({self.n}{sharing})"


def replaced_entities(work: PlainWork) -> Array:
    """[batch, row]: the entity that each row's negatives replace."""
    return np.asarray(np.where(work.read("corrupt_head"), work.read("head"), work.read("tail")))


class Uniform(Distribution):
    """Draws any entity, with equal chances.

    Args:
        n: How many to draw for each row.
        shared: Draw `n` for the whole batch instead, into `shared_negative`.
        group: Draw `n` for each run of this many rows instead, into `group_negative`. It must divide the batch size.
    """

    _n_entity: int

    def bind(self, rows: Rows, corrupt: str) -> Uniform:
        return self._copy(_n_entity=rows.n_entity)

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        draw_uniform(out.reshape(len(out), -1), work.key("negatives", place), work.numbers, self._n_entity)

    def log_prob(self, work: PlainWork, ids: Array) -> float:
        return -math.log(self._n_entity)


class Weighted(Distribution):
    """Draws entities in proportion to `weights ** power`. An entity whose weight is 0 is never drawn.

    Args:
        n: How many to draw for each row.
        weights: [entity], finite and not negative. By default, how often each is a head or a tail in the split.
        power: Below 1 it evens the weights out. The default is word2vec's.
        shared: Draw `n` for the whole batch instead, into `shared_negative`.
        group: Draw `n` for each run of this many rows instead, into `group_negative`. It must divide the batch size.
    """

    _tables: SharedValue[_Tables]

    def __init__(
        self, n: int, weights: Any = None, power: float = 0.75, shared: bool = False, group: int | None = None
    ) -> None:
        super().__init__(n, shared, group)
        self.weights, self.power = weights, checks.number("power", power, -np.inf)

    def bind(self, rows: Rows, corrupt: str) -> Weighted:
        if self.weights is None:
            return self._copy(_tables=derive(_tables, rows.degrees, self.power))
        weights = checked_weights("weights", as_array("weights", self.weights).copy(), rows.n_entity)
        return self._copy(weights=None, _tables=derive(_tables, weights[None], self.power))

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        aliases, ids = checks.frozen(self._tables.get().aliases), out.reshape(len(out), -1)
        coins = np.empty(ids.shape, np.int32)
        draw_uniform(ids, work.key("negatives", place), work.numbers, len(aliases))
        draw_uniform(coins, work.key("coins", place), work.numbers, COIN_SIDES)
        swap_for_aliases(ids.reshape(1, 1, 1, 1, -1), coins.reshape(1, 1, 1, 1, -1), aliases[None], 0)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return self._tables.get().log_probs.take(ids)

    def settings(self) -> dict[str, Any]:
        if self.weights is None:
            return {"power": self.power, "weights": "degrees"}
        weights = as_array("weights", self.weights).astype(np.float64)
        # As float32, since the last bits of computed weights differ between builds of NumPy.
        return {"power": self.power, "weights": digest((weights / weights.max()).astype(np.float32))}


class _Tables(NamedTuple):
    aliases: Array
    log_probs: Array


def _tables(parts: Array, power: float) -> _Tables:
    """Each entity's weight is the sum of its column of `parts`."""
    weights = parts.sum(axis=0)
    logs = np.full(len(weights), -np.inf)
    logs[weights > 0] = power * np.log(weights[weights > 0])
    logs -= logs.max()
    # Rounded to float32, since the last bits of a power differ between builds of NumPy.
    shares = np.exp(logs).astype(np.float32).astype(np.float64)
    return _Tables(alias_table(shares), (logs - np.log(shares.sum())).astype(np.float32))


class InBatch(Distribution):
    """Adds a column to `shared_negative` for each row: that row's replaced entity.

    `shared_negative_mask` is false where a column is a row's own entity. With `log_prob`, an entity's chance is its
    share of the served rows' tails, of their heads or, if both sides are corrupted, of both together.
    """

    columns_per_row, reads = 1, REPLACED
    _log_shares: SharedValue[Array]

    def __init__(self) -> None:
        self.n, self.shared = 0, True

    def bind(self, rows: Rows, corrupt: str) -> InBatch:
        sides = [0, 1] if rows.inverse else {"head": [0], "tail": [1]}.get(corrupt, [0, 1])
        return self._copy(_log_shares=derive(_log_shares, rows.degrees, sides))

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        out[...] = replaced_entities(work)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return self._log_shares.get().take(ids)

    def __repr__(self) -> str:
        return "InBatch()"


def _log_shares(degrees: Array, sides: list[int]) -> Array:
    counts = degrees[sides].sum(axis=0)
    return np.asarray(np.log(np.maximum(counts, 1) / counts.sum()), np.float32)


class _FromPools(Distribution):
    """Draws uniformly from a pool of entities that depends on the row."""

    _pools: SharedValue[Pools]

    def __init__(self, n: int) -> None:
        super().__init__(n)

    @abstractmethod
    def _pool_of_rows(self, work: PlainWork) -> Array: ...

    def _ranges(self, work: PlainWork) -> tuple[Array, Array]:
        starts, pool = self._pools.get().starts, self._pool_of_rows(work)
        return starts[pool], starts[pool + 1] - starts[pool]

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        members = checks.frozen(self._pools.get().members)
        draw_from_pools(out, work.key("negatives", place), work.numbers, *self._ranges(work), members)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return np.asarray(-np.log(self._ranges(work)[1])[..., None])


class SameType(_FromPools):
    """Draws uniformly from the entities that have the replaced entity's type. The graph must have entity types.

    Args:
        n: How many to draw for each row.
    """

    reads = REPLACED
    _types: SharedValue[Array]

    def bind(self, rows: Rows, corrupt: str) -> SameType:
        if rows.entity_types is None:
            raise ValueError(
                "SameType needs entity types, and the graph has none. Give KGDataset.read entity_types, or use "
                "SameRelation, which needs none"
            )
        return self._copy(_pools=derive(_type_pools, rows.entity_types), _types=rows.entity_types)

    def _pool_of_rows(self, work: PlainWork) -> Array:
        return self._types.get().take(replaced_entities(work))


def _type_pools(types: Array) -> Pools:
    """Types that are ranges of ids need no table of members."""
    n_type = int(types.max()) + 1
    if np.all(types[:-1] <= types[1:]):
        return Pools(types.searchsorted(np.arange(n_type + 1, dtype=types.dtype)), np.empty(0, np.int32))
    return group_into_pools(types, n_type)


class SameRelation(_FromPools):
    """Draws uniformly from the distinct entities that the served rows have on the replaced side of the row's relation.

    Args:
        n: How many to draw for each row.
    """

    reads = ("relation", "corrupt_head")
    _n_relation: int

    def bind(self, rows: Rows, corrupt: str) -> SameRelation:
        return self._copy(_pools=rows.relation_pools, _n_relation=rows.n_relation)

    def _pool_of_rows(self, work: PlainWork) -> Array:
        return relation_pool(work.read("relation"), work.read("corrupt_head"), self._n_relation)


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

    def bind(self, rows: Rows, corrupt: str) -> FromTable:
        n_rows, name = rows.n_entity if self.by == "entity" else rows.n_rows, f"the table by {self.by}"
        table = checks.ids(name, as_array(name, self.table), (n_rows, "candidate"), rows.n_entity)
        checks.integer("the number of candidates in the table", table.shape[1], 1, checks.MAX_ID)
        return self._copy(table=table, reads=REPLACED if self.by == "entity" else ())

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        rows = (replaced_entities(work) if self.by == "entity" else work.rows).astype(np.int64)
        members, width = checks.frozen(self.table.reshape(-1)), self.table.shape[1]
        key = work.key("negatives", place)
        draw_from_pools(out, key, work.numbers, rows * width, np.full_like(rows, width), members)

    def settings(self) -> dict[str, Any]:
        """Not the table itself: a run that resumes may well find its hard negatives anew."""
        return {"by": self.by}


class Custom(Distribution):
    """Draws with your own function, which runs in an actor. A loader copies it, with whatever it refers to.

    Args:
        n: How many negatives the function gives each row.
        draw: `draw(batch, rng)` returns entity ids, [row, n]. `batch` maps `head`, `relation` and `tail` (int64),
            `corrupt_head` and the extra columns to NumPy arrays of the whole batch. `rng` is a NumPy generator keyed
            by the seed, the epoch, the batch and this distribution's place in the list. The function must take its
            random numbers from `rng` and keep no state, or batches will depend on which actor makes them.
    """

    has_log_prob = False
    _function: UserCopy

    def __init__(self, n: int, draw: Callable[[Mapping[str, Array], np.random.Generator], Any]) -> None:
        super().__init__(n)
        if not callable(draw):
            raise TypeError(f"draw must be a function of (batch, rng), not {type(draw).__name__}")
        self.draw = draw

    def bind(self, rows: Rows, corrupt: str) -> Custom:
        function = UserCopy("Custom's draw", self.draw)
        return self._copy(draw=None, _function=function, reads=(*IDS, "corrupt_head", *rows.dtypes))

    def fill(self, work: PlainWork, place: int, out: Array) -> None:
        fields = {
            name: work.read(name).astype(np.int64 if name in IDS else work.fields[name].dtype) for name in self.reads
        }
        for batch, rng in enumerate(work.generators("custom", place)):
            drawn = self._function({name: values[batch] for name, values in fields.items()}, rng)
            is_usual = type(drawn) is np.ndarray and drawn.shape == out.shape[1:] and drawn.dtype in _ID_DTYPES
            if not (is_usual and copy_ids(drawn.ravel(), out[batch].reshape(-1), work.layout.n_entity)):
                what = f"what Custom's draw returns for batch {work.numbers[batch]}"
                out[batch] = checks.ids(what, as_array(what, drawn), out.shape[1:], work.layout.n_entity)
