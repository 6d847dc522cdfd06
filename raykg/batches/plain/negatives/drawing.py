"""The stage that fills `negative`, or `shared_negative`, from one or more distributions side by side."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.batches.plain.negatives.distribution import Distribution, Drawer
from raykg.batches.plain.negatives.uniform import Uniform, UniformDrawer
from raykg.batches.plain.served import ServedRows
from raykg.batches.stage import Field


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
    def of(cls, served: ServedRows, given: Sequence[Distribution], corrupt: str, log_prob: bool) -> list[Negatives]:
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
