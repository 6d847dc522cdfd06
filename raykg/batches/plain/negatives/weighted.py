"""Negatives in proportion to a weight for each entity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.plain.graph import derive
from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.negatives.distribution import Distribution, Drawer, as_array
from raykg.batches.plain.served import ServedRows
from raykg.graph.digest import digest
from raykg.kernels.bulk_draws import draw_uniform
from raykg.kernels.kernel import Array
from raykg.kernels.weighted import COIN_SIDES, alias_table, checked_weights, swap_for_aliases
from raykg_actors.derived import Derived


class Weighted(Distribution):
    """Draws entities in proportion to `weights ** power`. An entity whose weight is 0 is never drawn.

    Args:
        n: How many to draw for each row.
        weights: [entity], finite and not negative. By default, how often each is a head or a tail in the split.
        power: Below 1 it evens the weights out. The default is word2vec's.
        shared: Draw `n` for the whole batch instead, into `shared_negative`.
    """

    def __init__(self, n: int, weights: Any = None, power: float = 0.75, shared: bool = False) -> None:
        super().__init__(n, shared)
        self.weights, self.power = weights, checks.number("power", power, -np.inf)

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        if self.weights is None:
            return _WeightedDrawer(derive(_tables, served.degrees, self.power))
        weights = checked_weights("weights", as_array("weights", self.weights).copy(), served.n_entity)
        return _WeightedDrawer(derive(_tables, weights[None], self.power))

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


@dataclass(frozen=True)
class _WeightedDrawer(Drawer):
    tables: Derived[_Tables]

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        aliases, ids = checks.frozen(self.tables.get().aliases), out.reshape(len(out), -1)
        coins = np.empty(ids.shape, np.int32)
        draw_uniform(ids, work.key("negatives", place), work.numbers, len(aliases))
        draw_uniform(coins, work.key("coins", place), work.numbers, COIN_SIDES)
        swap_for_aliases(ids.reshape(1, 1, 1, 1, -1), coins.reshape(1, 1, 1, 1, -1), aliases[None], 0)

    def log_prob(self, work: PlainWork, ids: Array) -> Array:
        return self.tables.get().log_probs.take(ids)
