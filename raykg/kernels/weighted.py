"""Negatives in proportion to weights, by Walker's alias method: two draws and one look-up each."""

from __future__ import annotations

from typing import Any

import numpy as np

from raykg.kernels.kernel import Array, kernel

COIN_SIDES = 1 << 30


@kernel
def swap_for_aliases(ids: Array, coins: Array, aliases: Array, first_source: int) -> None:
    """Turns uniform `ids`, [batch, source shard, ...], into weighted ones, given an alias table for each shard."""
    for batch in range(ids.shape[0]):
        for s in range(ids.shape[1]):
            table = aliases[first_source + s]
            for t in range(ids.shape[2]):
                drawn, coin = np.ascontiguousarray(ids[batch, s, t]).reshape(-1), coins[batch, s, t].reshape(-1)
                for i in range(len(drawn)):
                    entity = np.uint32(drawn[i])
                    threshold, alias = table[entity, 0], table[entity, 1]
                    drawn[i] = drawn[i] if coin[i] < threshold else alias


def checked_weights(name: str, values: Any, n_entity: int) -> Array:
    """A float64 copy of a weight for each entity."""
    weights = np.asarray(values)
    if weights.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {weights.dtype}")
    if weights.shape != (n_entity,):
        raise ValueError(f"{name} must have shape [{n_entity}], not {list(weights.shape)}")
    weights = weights.astype(np.float64)
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        raise ValueError(f"{name} must be finite and not negative, but entity {bad[0]} has {weights[bad[0]]}")
    if not weights.any():
        raise ValueError(f"{name} are all zero, so there is nothing to draw")
    return weights


def alias_table(weights: Array) -> Array:
    """int32 [entity, 2]: the coin below which a uniformly drawn entity is kept, and the one that replaces it if not."""
    table = np.zeros((len(weights), 2), np.int32)
    if weights.any():
        share = weights / weights.max()
        _pair_up(share * (len(share) / share.sum()), table)
    return table


@kernel
def _pair_up(share: Array, table: Array) -> None:
    """Tops up each entity whose `share` is below the mean, 1, from one that is above it."""
    heaviest = np.argmax(share)
    for entity in range(len(share)):
        # What stands if rounding leaves the entity unpaired. A weight of zero must never be drawn, even then.
        table[entity, 0], table[entity, 1] = COIN_SIDES if share[entity] > 0 else 0, heaviest
    light, heavy = np.empty(len(share), np.int32), np.flatnonzero(share >= 1)
    n_light, n_heavy = 0, len(heavy)
    for entity in range(len(share)):
        if share[entity] < 1:
            light[n_light], n_light = entity, n_light + 1
    while n_light and n_heavy:
        taker, giver = light[n_light - 1], heavy[n_heavy - 1]
        table[taker, 0], table[taker, 1] = round(share[taker] * COIN_SIDES), giver
        share[giver] -= 1 - share[taker]
        if share[giver] < 1:
            light[n_light - 1], n_heavy = giver, n_heavy - 1
        else:
            n_light -= 1
