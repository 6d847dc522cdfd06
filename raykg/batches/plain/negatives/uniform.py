"""Negatives that are any entity, with equal chances."""

from __future__ import annotations

import math
from dataclasses import dataclass

from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.negatives.distribution import Distribution, Drawer
from raykg.batches.plain.served import ServedRows
from raykg.kernels.bulk_draws import draw_uniform
from raykg.kernels.kernel import Array


class Uniform(Distribution):
    """Draws any entity, with equal chances.

    Args:
        n: How many to draw for each row.
        shared: Draw `n` for the whole batch instead, into `shared_negative`.
    """

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        return UniformDrawer(served.n_entity)


@dataclass(frozen=True)
class UniformDrawer(Drawer):
    """Gives every entity the same chance."""

    n_entity: int

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        draw_uniform(out.reshape(len(out), -1), work.key("negatives", place), work.numbers, self.n_entity)

    def log_prob(self, work: PlainWork, ids: Array) -> float:
        return -math.log(self.n_entity)
