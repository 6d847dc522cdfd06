"""Negatives that are the other rows' entities."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.batches.plain.graph import derive
from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.negatives.distribution import REPLACED, Distribution, Drawer, replaced_entities
from raykg.batches.plain.served import ServedRows
from raykg.kernels.kernel import Array
from raykg_actors.derived import Derived


class InBatch(Distribution):
    """Adds a column to `shared_negative` for each row: that row's replaced entity.

    `shared_negative_mask` is false where a column is a row's own entity. With `log_prob`, an entity's chance is its
    share of the served rows' tails, of their heads or, if both sides are corrupted, of both together.
    """

    columns_per_row = 1

    def __init__(self) -> None:
        self.n, self.shared = 0, True

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        sides = [0, 1] if served.inverse else {"head": [0], "tail": [1]}.get(corrupt, [0, 1])
        return _InBatchDrawer(derive(_log_shares, served.degrees, sides))

    def __repr__(self) -> str:
        return "InBatch()"


def _log_shares(degrees: Array, sides: list[int]) -> Array:
    counts = degrees[sides].sum(axis=0)
    return np.asarray(np.log(np.maximum(counts, 1) / counts.sum()), np.float32)


@dataclass(frozen=True)
class _InBatchDrawer(Drawer):
    log_shares: Derived[Array]
    reads = REPLACED

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        out[...] = replaced_entities(work)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return self.log_shares.get().take(ids)
