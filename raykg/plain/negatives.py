"""The stages that choose which end of each row to replace, draw its negatives, and mask those that are true."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.stage import Field
from raykg.kernels.answers import KnownIndex
from raykg.kernels.bulk_draws import draw_uniform
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import COIN_SIDES
from raykg.plain.answers import BACKWARDS, FORWARDS, Question
from raykg.plain.distributions import REPLACED, Distribution, Drawer, Uniform, UniformDrawer, replaced_entities
from raykg.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.plain.rows import Pools, Rows, Split, derive
from raykg_actors.derived import SharedValue

CORRUPTIONS = ("tail", "head", "both", "bernoulli")


@dataclass(frozen=True)
class ChooseSides(PlainStage):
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
        return {"corrupt_head": layout.per_row("bool")}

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


class _Part(NamedTuple):
    place: int
    n: int
    columns_per_row: int
    drawer: Drawer


@dataclass(frozen=True)
class Negatives(PlainStage):
    """Draws the field `name`, in which each distribution has its own columns."""

    name: str
    parts: Sequence[_Part]
    log_prob: bool

    @classmethod
    def of(cls, served: Rows, given: Sequence[Distribution], corrupt: str, log_prob: bool) -> list[Negatives]:
        """A stage for the negatives that each row has, and one for those that are shared, if there are any."""
        parts: dict[str, list[_Part]] = {"negative": [], "shared_negative": []}
        for place, each in enumerate(given):
            if log_prob and not each.has_log_prob:
                raise ValueError(f"log_prob needs the chance of each draw, which {type(each).__name__} does not know")
            part = _Part(place, each.n, each.columns_per_row, each.drawer(served, corrupt))
            parts["shared_negative" if each.shared else "negative"].append(part)
        return [cls(name, its_parts, log_prob) for name, its_parts in parts.items() if its_parts]

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for part in self.parts for name in part.drawer.reads)

    @property
    def columns_per_row(self) -> int:
        """How many columns each row of the batch adds, as `InBatch` does."""
        return sum(part.columns_per_row for part in self.parts)

    def ids(self, layout: PlainLayout) -> Field:
        """The shape and dtype of the drawn ids."""
        width = sum(part.n for part in self.parts) + self.columns_per_row * layout.most_rows
        if self.name == "negative":
            return layout.per_row(layout.id_dtype, width)
        return Field((width,), layout.id_dtype, per_row=(self.columns_per_row,))

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        ids = self.ids(layout)
        return {self.name: ids, **({f"{self.name}_log_prob": ids._replace(dtype="float32")} if self.log_prob else {})}

    def is_portable(self, layout: PlainLayout) -> bool:
        return all(isinstance(part.drawer, UniformDrawer) for part in self.parts)

    def fill(self, work: PlainWork) -> None:
        front = (len(work.numbers), work.size) if self.name == "negative" else (len(work.numbers),)
        field, first = work.claim(self.name) if self.name in work else None, 0
        log_probs = work.claim(f"{self.name}_log_prob") if f"{self.name}_log_prob" in work else None
        for place, n, columns_per_row, drawer in self.parts:
            width = n + columns_per_row * work.size
            is_in_place = field is not None and len(self.parts) == 1
            ids = field if field is not None and is_in_place else np.empty((*front, width), work.layout.id_dtype)
            drawer.draw(work, place, ids)
            if field is not None and not is_in_place:
                field[..., first : first + width] = ids
            if log_probs is not None:
                log_probs[..., first : first + width] = drawer.log_prob(work, ids)
            first += width


_ONE_LANE = np.zeros(1, np.int32)


@dataclass(frozen=True)
class KnownAnswers:
    """An index of the answers to each served triple, in one direction or in one after the other."""

    index: SharedValue[KnownIndex]
    n_triple: int
    has_both_directions: bool
    knows_served_rows: bool

    @classmethod
    def of(cls, served: Rows, corrupt: str, known: Sequence[Split], match: Sequence[str]) -> KnownAnswers:
        """Indexes the `known` splits in the directions that `corrupt` needs."""
        one_way = None if served.inverse else {"tail": (FORWARDS,), "head": (BACKWARDS,)}.get(corrupt)
        question = Question(served.split, one_way or (FORWARDS, BACKWARDS), known, match)
        index = question.answered(partial(KnownIndex, n_entity=served.n_entity))
        return cls(index, served.split.n_triple, one_way is None, any(each is served.split for each in known))

    def entries(self, work: PlainWork) -> Array:
        """[batch, row]: where the index has each row's query."""
        if not self.has_both_directions:
            return work.rows
        # Row T + i already names the backward query of triple i, so replacing the head swaps the halves.
        swapped = np.where(work.rows < self.n_triple, work.rows + self.n_triple, work.rows - self.n_triple)
        return np.where(work.read("corrupt_head"), swapped, work.rows)


@dataclass(frozen=True)
class Filter(PlainStage):
    """Writes the mask of one field of negatives. Without `known`, it masks only each row's own entity."""

    negatives: str
    """The field that is filtered."""
    ids: Field
    known: KnownAnswers | None

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.negatives, *REPLACED

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        shape, per_row = (layout.most_rows, self.ids.shape[-1]), (1, self.ids.per_row[-1])
        return {f"{self.negatives}_mask": Field(shape, "bool", per_row=per_row)}

    def fill(self, work: PlainWork) -> None:
        mask = work.claim(f"{self.negatives}_mask")
        ids = work.read(self.negatives).reshape(len(mask), -1, mask.shape[-1])  # one row if they are shared
        if self.known is None:
            np.not_equal(ids, replaced_entities(work)[..., None], out=mask)
            return
        self.known.index.get().mask(mask, self.known.entries(work), ids[:, None], _ONE_LANE)
        if not self.known.knows_served_rows:
            mask &= ids != replaced_entities(work)[..., None]
