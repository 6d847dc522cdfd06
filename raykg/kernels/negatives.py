"""Drawing negatives: uniformly, from given candidates, or in proportion to weights by Walker's alias method."""

from __future__ import annotations

from typing import Any

import numpy as np

from raykg.checks import frozen
from raykg.kernels.kernel import Array, kernel, prefetch, prepare_to_write
from raykg.kernels.streams import draw, new_scratch


@kernel
def fill_runs(
    out: Array, key: int, step: int, per_step: int, source: int, firsts: Array, lows: Array, counts: Array, kinds: Array
) -> None:
    """Fills `out`, [batch, source shard, run, draw], from one stream for each batch and source shard.

    Run t starts at draw number `firsts[t]`. `kinds`, [batch, row], chooses each row's range of ids among `lows` and
    `counts`, which are [source shard, range].
    """
    n_rows = kinds.shape[1]
    scratch, row_lows, row_counts = new_scratch(), np.empty(n_rows, np.int32), np.empty(n_rows, np.int32)
    for batch in range(out.shape[0]):
        for s in range(out.shape[1]):
            for row in range(n_rows):
                row_lows[row], row_counts[row] = lows[s, kinds[batch, row]], counts[s, kinds[batch, row]]
            stream = (key, source + s, batch % per_step, step + batch // per_step)
            for t in range(out.shape[2]):
                run = np.ascontiguousarray(out[batch, s, t])  # no copy: it tells Numba what is already so
                draw(run, stream, firsts[t], len(run) // n_rows, row_lows, row_counts, scratch)


@kernel
def gather_lanes(local: Array, sources: Array, entities: Array, out: Array, shard: int) -> None:
    """Looks up `local`, [batch, lane, row, negative], in `entities`, into `out[:, shard]`, with rows before lanes."""
    n_batches, n_lanes, n_rows, n_negative = local.shape
    for lane in range(n_lanes):
        table = entities[sources[lane]]  # one table at a time stays in the cache
        for batch in range(n_batches):
            for row in range(n_rows):
                # The writes jump from row to row, which the processor does not foresee.
                upcoming = np.int64(out[batch, shard, min(row + 4, n_rows - 1), lane].ctypes.data)
                for line in range(0, 4 * n_negative, 64):
                    prefetch(upcoming + line)
                for k in range(n_negative):
                    out[batch, shard, row, lane, k] = table[np.uint32(local[batch, lane, row, k])]


NO_CANDIDATE = -1


def spread(candidates: Array, shard_of: Array, index_of: Array, n_shard: int, width: int) -> tuple[Array, Array]:
    """Global ids [..., candidate] as local ids [..., shard, width] in their given order, and which are no padding."""
    shape = (*candidates.shape[:-1], n_shard, width)
    ids, usable = np.zeros(shape, np.int32), np.zeros(shape, np.bool_)
    rows = frozen(candidates.reshape(-1, candidates.shape[-1]))
    _spread(rows, shard_of, index_of, ids.reshape(-1, n_shard, width), usable.reshape(-1, n_shard, width))
    return ids, usable


@kernel
def _spread(candidates: Array, shard_of: Array, index_of: Array, ids: Array, usable: Array) -> None:
    filled = np.empty(ids.shape[1], np.int64)
    for row in range(len(candidates)):
        filled[:] = 0
        for entity in candidates[row]:
            if entity != NO_CANDIDATE:
                shard = shard_of[entity]
                ids[row, shard, filled[shard]], usable[row, shard, filled[shard]] = index_of[entity], True
                filled[shard] += 1


def order_by_shard(candidates: Array, shard_of: Array) -> Array:
    """int32, in the shape of `candidates`: the stable order that sorts each row by shard, with padding last."""
    shards = shard_of[candidates].astype(np.uint16)
    shards[candidates == NO_CANDIDATE] = np.iinfo(np.uint16).max
    return np.argsort(shards, kind="stable").astype(np.int32)


@kernel
def longest_run(candidates: Array, shard_of: Array, n_shard: int) -> int:
    """The most candidates that any row has on one shard."""
    longest, found = 0, np.empty(n_shard, np.int64)
    for row in range(len(candidates)):
        found[:] = 0
        for entity in candidates[row]:
            if entity != NO_CANDIDATE:
                found[shard_of[entity]] += 1
                longest = max(longest, found[shard_of[entity]])
    return longest


_IDS_AT_A_TIME = 128


@kernel
def copy_ids(ids: Array, out: Array, n_entity: int) -> bool:
    """Copies flat `ids`, and returns whether all of them are entities."""
    highest = np.uint64(0)
    for first in range(0, len(ids), _IDS_AT_A_TIME):
        prepare_to_write(np.int64(out.ctypes.data) + first * out.itemsize, _IDS_AT_A_TIME * out.itemsize)
        for i in range(np.uint64(first), np.uint64(min(first + _IDS_AT_A_TIME, len(ids)))):
            out[i], highest = ids[i], max(highest, np.uint64(np.int64(ids[i])))  # a negative number counts as huge
    return bool(highest < np.uint64(n_entity))


@kernel
def mask_own(mask: Array, ids: Array, own: Array, group: int, adds: bool) -> None:
    """Sets `mask`, [batch, row, negative], to whether a negative differs from the row's `own` entity.

    `ids` are [batch, group, negative], for each `group` rows in turn. With `adds`, what is false stays so.
    """
    narrow = np.empty(mask.shape[2], np.int32)
    for batch in range(mask.shape[0]):
        for first in range(0, mask.shape[1], group):
            its_ids = np.uint64(first // group)
            for k in range(len(narrow)):
                narrow[k] = ids[batch, its_ids, k]
            for row in range(first, min(first + group, mask.shape[1])):
                at, entity = np.uint64(row), np.int32(own[batch, row])
                if adds:
                    for k in range(len(narrow)):
                        mask[batch, at, k] &= narrow[k] != entity
                else:
                    for k in range(len(narrow)):
                        mask[batch, at, k] = narrow[k] != entity


COIN_SIDES = 1 << 30
_LOOK_AHEAD = 128  # draws


@kernel
def swap_for_aliases(ids: Array, coins: Array, aliases: Array, first_source: int) -> None:
    """Turns uniform `ids`, [batch, source shard, ...], into weighted ones, given an alias table for each shard."""
    for batch in range(ids.shape[0]):
        for s in range(ids.shape[1]):
            table = aliases[first_source + s]
            for t in range(ids.shape[2]):
                drawn, coin = np.ascontiguousarray(ids[batch, s, t]).reshape(-1), coins[batch, s, t].reshape(-1)
                address, last = np.int64(table.ctypes.data), len(drawn) - 1
                for i in range(len(drawn)):
                    prefetch(address + 8 * np.int64(drawn[np.uint64(min(i + _LOOK_AHEAD, last))]))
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
