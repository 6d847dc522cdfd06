"""The stage that masks negatives which make a known triple, or the row's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raykg.batches.plain.graph import Split
from raykg.batches.plain.known import BACKWARDS, FORWARDS, Question
from raykg.batches.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.batches.plain.negatives.distribution import REPLACED, replaced_entities
from raykg.batches.plain.served import ServedRows
from raykg.batches.stage import Field
from raykg.kernels.kernel import Array
from raykg.kernels.known import KnownIndex
from raykg_actors.derived import Derived

_ONE_LANE = np.zeros(1, np.int32)


@dataclass(frozen=True)
class KnownAnswers:
    """An index of the answers to each served triple, in one direction or in one after the other."""

    index: Derived[KnownIndex]
    n_triple: int
    has_both_directions: bool
    knows_served_rows: bool

    @classmethod
    def of(cls, served: ServedRows, corrupt: str, known: Sequence[Split], match: Sequence[str]) -> KnownAnswers:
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
