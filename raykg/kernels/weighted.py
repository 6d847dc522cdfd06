"""Negatives in proportion to weights, by Walker's alias method: two draws and one look-up each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raykg.checks import frozen
from raykg.graph.sharding import Sharding
from raykg.kernels.kernel import Array, kernel
from raykg.kernels.negatives import Box, UniformDraws, fill_uniform
from raykg.kernels.streams import derive_key

_COIN_SIDES = 1 << 30


@dataclass(frozen=True, eq=False)
class WeightedDraws(UniformDraws):
    """Draws an entity uniformly, then a coin that may swap it for its alias."""

    def fill(self, out: Array, box: Box, tables: Mapping[str, Array]) -> Array | None:
        usable = super().fill(out, box, tables)
        coins, sides = box.empty(self.n_negative), np.full_like(self.counts, _COIN_SIDES)
        key = derive_key("coins", self.seed, box.span.epoch)
        fill_uniform(coins, box, key, self.flat, self.lows, sides, np.zeros((len(out), 1), np.int32))
        _swap_for_aliases(out, coins, tables["aliases"], box.sources.start)
        return usable


@kernel
def _swap_for_aliases(ids: Array, coins: Array, aliases: Array, first_source: int) -> None:
    for batch in range(ids.shape[0]):
        for s in range(ids.shape[1]):
            table = aliases[first_source + s]
            for t in range(ids.shape[2]):
                drawn, coin = np.ascontiguousarray(ids[batch, s, t]).reshape(-1), coins[batch, s, t].reshape(-1)
                for i in range(len(drawn)):
                    entity = np.uint32(drawn[i])
                    threshold, alias = table[entity, 0], table[entity, 1]
                    drawn[i] = drawn[i] if coin[i] < threshold else alias


def alias_tables(weights: Array, sharding: Sharding) -> Array:
    """int32 [shard, local id, 2]: the coin below which an entity is kept, and its alias. `weights` is by global id."""
    tables = np.zeros((*sharding.shard_and_idx_to_entity.shape, 2), np.int32)
    for table, entities, count in zip(tables, sharding.shard_and_idx_to_entity, sharding.shard_counts):
        share = weights[entities[:count]]
        if share.any():
            share = share / share.max()
            _pair_up(share * (count / share.sum()), table)
    return frozen(tables)


@kernel
def _pair_up(share: Array, table: Array) -> None:
    """Tops up each entity whose `share` is below the mean, 1, from one that is above it."""
    heaviest = np.argmax(share)
    for entity in range(len(share)):
        # What stands if rounding leaves the entity unpaired. A weight of zero must never be drawn, even then.
        table[entity, 0], table[entity, 1] = _COIN_SIDES if share[entity] > 0 else 0, heaviest
    light, heavy = np.empty(len(share), np.int32), np.flatnonzero(share >= 1)
    n_light, n_heavy = 0, len(heavy)
    for entity in range(len(share)):
        if share[entity] < 1:
            light[n_light], n_light = entity, n_light + 1
    while n_light and n_heavy:
        taker, giver = light[n_light - 1], heavy[n_heavy - 1]
        table[taker, 0], table[taker, 1] = round(share[taker] * _COIN_SIDES), giver
        share[giver] -= 1 - share[taker]
        if share[giver] < 1:
            light[n_light - 1], n_heavy = giver, n_heavy - 1
        else:
            n_light -= 1
