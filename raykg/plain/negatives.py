"""The stages that choose which end of each row to replace, draw its negatives, and mask those that are true."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raykg.batches.stage import Field, Length, Stage
from raykg.kernels.answers import KnownIndex
from raykg.kernels.bulk_draws import draw_uniform
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import COIN_SIDES, mask_own
from raykg.plain.answers import BACKWARDS, FORWARDS, index_answers
from raykg.plain.distributions import REPLACED, Distribution, Uniform, replaced_entities
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.rows import Pools, Rows, Split, derive
from raykg_actors.shared_values import SharedValue

CORRUPTIONS = ("tail", "head", "both", "bernoulli")


@dataclass(frozen=True)
class ChooseSides(Stage):
    """Decides for each row whether its negatives replace the head or the tail."""

    corrupt: str
    thresholds: SharedValue[Array] | None
    """For "bernoulli", by relation: the coin below which the head is replaced."""

    @classmethod
    def of(cls, served: Rows, corrupt: str) -> ChooseSides:
        return cls(corrupt, derive(_thresholds, served.relation_pools) if corrupt == "bernoulli" else None)

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("relation",) if self.thresholds else ()

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {"corrupt_head": Field(("row",), "bool")}

    def fill(self, work: PlainWork) -> None:
        if self.corrupt in ("tail", "head"):
            work.put("corrupt_head", self.corrupt == "head")
            return
        coins = np.empty((len(work.numbers), work.size), np.int32)
        draw_uniform(coins, work.key("sides"), work.numbers, COIN_SIDES)
        below = self.thresholds.get().take(work.read("relation")) if self.thresholds else COIN_SIDES // 2
        np.less(coins, below, out=work.claim("corrupt_head"))


def _thresholds(pools: Pools) -> Array:
    """For the relations, and then their inverses. `tph / (tph + hpt)` is the tails' share of the distinct ends."""
    tails, heads = np.diff(pools.starts).reshape(-1, 2).T
    return np.asarray(np.append(tails, heads) * COIN_SIDES // np.tile(np.maximum(tails + heads, 1), 2), np.int32)


def checked_distributions(negatives: Any) -> list[Distribution]:
    """The `negatives` argument as a list."""
    given = [] if negatives is None else negatives if isinstance(negatives, (list, tuple)) else [negatives]
    for each in given:
        if isinstance(each, bool) or not isinstance(each, (numbers.Integral, Distribution)):
            raise TypeError(
                "negatives must be a count, a distribution from raykg.negatives such as Uniform(64), or a list of "
                f"them, not {each!r}"
            )
        if isinstance(each, numbers.Integral) and int(each) < 1:
            raise ValueError(f"negatives must be at least 1, or None for no negatives, not {each}")
    return [each if isinstance(each, Distribution) else Uniform(int(each)) for each in given]


@dataclass(frozen=True)
class Negatives(Stage):
    """Draws the field `name`, in which each distribution has its own columns. Its last axis is called `name` too."""

    name: str
    parts: Mapping[int, Distribution]
    """The bound distributions, by their places in the user's list."""
    log_prob: bool
    group: int | None
    """The rows that share each row of "group_negative"."""

    @classmethod
    def of(cls, served: Rows, given: Sequence[Distribution], corrupt: str, log_prob: bool) -> list[Negatives]:
        """A stage for each field of negatives: those of each row, of the whole batch, and of each group of rows."""
        parts: dict[str, dict[int, Distribution]] = {"negative": {}, "shared_negative": {}, "group_negative": {}}
        if len(groups := {each.group for each in given if each.group}) > 1:
            raise ValueError(f"grouped negatives share one field, so all need the same group, not {sorted(groups)}")
        for place, each in enumerate(given):
            if log_prob and not each.has_log_prob:
                raise ValueError(f"log_prob needs the chance of each draw, which {type(each).__name__} does not know")
            parts[each.field][place] = each.bind(served, corrupt)
        return [cls(name, its, log_prob, next(iter(its.values())).group) for name, its in parts.items() if its]

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for part in self.parts.values() for name in part.reads)

    @property
    def columns_per_row(self) -> int:
        """How many columns each row of the batch adds, as `InBatch` does."""
        return sum(part.columns_per_row for part in self.parts.values())

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        columns = partial(_n_columns, sum(part.n for part in self.parts.values()), self.columns_per_row)
        if self.group and layout.batch_size % self.group:
            raise ValueError(f"group must divide batch_size, {layout.batch_size}, and {self.group} does not")
        return {self.name: columns, **({"group": partial(_n_groups, self.group)} if self.group else {})}

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        shape = (self.name,) if self.name == "shared_negative" else ("group" if self.group else "row", self.name)
        log_probs = {f"{self.name}_log_prob": Field(shape, "float32")} if self.log_prob else {}
        return {self.name: Field(shape, layout.id_dtype), **log_probs}

    def is_portable(self, layout: PlainLayout) -> bool:
        return all(isinstance(part, Uniform) for part in self.parts.values())

    def fill(self, work: PlainWork) -> None:
        front = len(work.numbers), *work.layout.shape(work.layout.fields[self.name], work.size)[:-1]
        field, first = work.claim(self.name) if self.name in work else None, 0
        log_probs = work.claim(f"{self.name}_log_prob") if self.log_prob and f"{self.name}_log_prob" in work else None
        for place, part in self.parts.items():
            width = _n_columns(part.n, part.columns_per_row, work.size)
            is_in_place = field is not None and len(self.parts) == 1
            ids = field if field is not None and is_in_place else np.empty((*front, width), work.layout.id_dtype)
            part.fill(work, place, ids)
            if field is not None and not is_in_place:
                field[..., first : first + width] = ids
            if log_probs is not None:
                log_probs[..., first : first + width] = part.log_prob(work, ids)
            first += width


def _n_columns(n: int, columns_per_row: int, n_rows: int) -> int:
    return n + columns_per_row * n_rows


def _n_groups(group: int, n_rows: int) -> int:
    return -(-n_rows // group)


_ONE_LANE = np.zeros(1, np.int32)


@dataclass(frozen=True)
class FilterIndex:
    """An index of the answers to each served triple, in one direction or in one after the other."""

    index: SharedValue[KnownIndex]
    n_triple: int
    has_both_directions: bool
    knows_served_rows: bool

    @classmethod
    def of(cls, served: Rows, corrupt: str, known: Sequence[Split], match: Sequence[str]) -> FilterIndex:
        """Indexes the `known` splits in the directions that `corrupt` needs."""
        one_way = None if served.inverse else {"tail": (FORWARDS,), "head": (BACKWARDS,)}.get(corrupt)
        build = partial(KnownIndex, n_entity=served.n_entity)
        index = index_answers(served.split, one_way or (FORWARDS, BACKWARDS), known, match, build)
        return cls(index, served.split.n_triple, one_way is None, any(each is served.split for each in known))

    def entries(self, work: PlainWork) -> Array:
        """[batch, row]: where the index has each row's query."""
        if not self.has_both_directions:
            return work.rows
        # Row T + i already names the backward query of triple i, so replacing the head swaps the halves.
        swapped = np.where(work.rows < self.n_triple, work.rows + self.n_triple, work.rows - self.n_triple)
        return np.where(work.read("corrupt_head"), swapped, work.rows)


@dataclass(frozen=True)
class Filter(Stage):
    """Writes the mask of one field of negatives. Without `known`, it masks only each row's own entity."""

    negatives: str
    """The field that is filtered."""
    group: int
    """The rows that share each of its rows, unless all do."""
    known: FilterIndex | None

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.negatives, *REPLACED

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {f"{self.negatives}_mask": Field(("row", self.negatives), "bool")}

    def fill(self, work: PlainWork) -> None:
        mask = work.claim(f"{self.negatives}_mask")
        ids = work.read(self.negatives).reshape(len(mask), -1, mask.shape[-1])  # one row if they are shared
        if self.known:
            self.known.index.get().mask(mask, self.known.entries(work), ids[:, None], _ONE_LANE, self.group)
        self.mask_own_entities(work, ids, mask)

    def mask_own_entities(self, work: PlainWork, ids: Array, mask: Array) -> None:
        """Masks each row's own entity too, unless the known triples have it already."""
        if not self.known or not self.known.knows_served_rows:
            group = self.group if ids.shape[1] > 1 else work.size
            mask_own(mask, ids, replaced_entities(work), group, self.known is not None)


@dataclass(frozen=True)
class DrawAndFilter(Stage):
    """Does the work of both stages for uniform negatives of each row, in one pass over memory."""

    negatives: Negatives
    filter: Filter
    reads = ("negative", *REPLACED)

    @staticmethod
    def suits(negatives: Negatives) -> bool:
        """Whether it can stand for that stage."""
        kinds = [type(part) for part in negatives.parts.values()]
        return negatives.name == "negative" and kinds == [Uniform] and not negatives.log_prob

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return self.negatives.axes(layout)

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {**self.negatives.fields(layout), **self.filter.fields(layout)}

    def fill(self, work: PlainWork) -> None:
        if "negative_mask" not in work or not (known := self.filter.known):
            self.negatives.fill(work)
            return
        ids, mask, key = (
            work.claim("negative"),
            work.claim("negative_mask"),
            work.key("negatives", *self.negatives.parts),
        )
        known.index.get().draw_and_mask(ids, mask, known.entries(work), key, work.numbers, work.layout.n_entity)
        self.filter.mask_own_entities(work, ids, mask)
