"""The stage that chooses which end of each row its negatives replace."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.batches.plain.graph import derive
from raykg.batches.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.batches.plain.served import Pools, ServedRows
from raykg.batches.stage import Field
from raykg.kernels.bulk_draws import draw_uniform
from raykg.kernels.kernel import Array
from raykg.kernels.weighted import COIN_SIDES
from raykg_actors.derived import Derived

CORRUPTIONS = ("tail", "head", "both", "bernoulli")


@dataclass(frozen=True)
class ChooseSides(PlainStage):
    """Decides for each row whether its negatives replace the head or the tail."""

    corrupt: str
    thresholds: Derived[Array] | None
    """For "bernoulli", by relation: the coin below which the head is replaced."""

    @classmethod
    def of(cls, served: ServedRows, corrupt: str) -> ChooseSides:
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
