"""The batches that a sampler must give, computed one id at a time from global triples and the reference streams.

It reads a sharding's tables, and nothing else that raykg computes.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from plain_streams import COIN_SIDES, alias_table, derive_key, draw, permuted

FREE = -1
"""In an expected array: any value in range will do, because it only pads."""

HEAD, TAIL = 0, 2
DTYPES = {
    **dict.fromkeys(["head", "relation", "tail", "negative", "negative_sort_idx"], np.int32),
    "triple_idx": np.int64,
    "triple_weight": np.float32,
}


@dataclass(frozen=True, eq=False)
class Graph:
    triples: Any
    """[triple, 3]: global ids in input order, with any inverses."""
    n_relation: int
    sharding: Any
    type_firsts: Any
    mode: str
    dummy: str = "none"


@dataclass(frozen=True, eq=False)
class Settings:
    positives: Any = "rigid"
    """ "rigid", "random", or a function of (idx, rng, counts, offsets, shape) that acts as `sample_triples`."""
    negatives: Any = "uniform"
    """ "uniform", "typed", "weighted", "candidates", "none", or a function of (sample_idx, rng, shape)."""
    scheme: str = "t"
    flat: bool = False
    local: bool = False
    n_negative: int = 3
    entity_weights: Any = None
    candidates: Any = None
    """For HEAD and TAIL, [1 or triple, candidate], in input order."""
    mask_on_gather: bool = False
    sort_idx: bool = False
    known: Any = None
    """[triple, 3] to filter, or None for no filter."""
    shard_bs: int = 16
    batches_per_step: int = 2
    smoothing: float | None = None
    """None for no frequency weights."""
    duplicate: bool = False
    triple_idx: bool = True
    shuffle: bool = True
    seed: int = 11
    negative_seed: int = 12


class Oracle:
    def __init__(self, graph, settings):
        self.graph, self.settings, sharding = graph, settings, graph.sharding
        self.n_shard = n_shard = sharding.n_shard
        self.shard_of, self.local_of = sharding.entity_to_shard.tolist(), sharding.entity_to_idx.tolist()
        self.members = [[e for e in row if e < sharding.n_entity] for row in sharding.shard_and_idx_to_entity.tolist()]

        self.local_columns = {"ht_shardpair": (HEAD, TAIL), "h_shard": (HEAD,), "t_shard": (TAIL,)}[graph.mode]
        self.counts = np.zeros((n_shard,) * len(self.local_columns), np.int64)
        given = graph.triples.tolist()
        homes = [tuple(self.shard_of[triple[column]] for column in self.local_columns) for triple in given]
        for home in homes:
            self.counts[home] += 1
        self.offsets = self.counts.cumsum().reshape(self.counts.shape) - self.counts
        self.input_rows = sorted(range(len(given)), key=homes.__getitem__)
        self.triples = [given[row] for row in self.input_rows]

        n_blocks = self.counts.size // n_shard
        size = math.ceil(settings.shard_bs / n_blocks) // (2 if settings.duplicate else 1)
        self.per_partition = size - size % 2 if settings.scheme == "ht" else size
        self.per_step = self.per_partition * settings.batches_per_step
        self.n_steps = math.ceil(self.counts.max() / self.per_step)
        block = self.per_partition * (2 if settings.duplicate else 1)
        replaced = {"h": [HEAD] * block, "t": [TAIL] * block, "ht": [HEAD] * (block // 2) + [TAIL] * (block // 2)}
        self.replaced = replaced[settings.scheme] * n_blocks
        self.sides = sorted(set(self.replaced))

        self.flat, self.width = settings.flat, settings.n_negative
        if settings.negatives == "candidates":
            lists = [settings.candidates[side].tolist() for side in self.sides]
            self.flat = all(len(rows) == 1 for rows in lists)
            self.width = max(max(Counter(self.shard_of[e] for e in row).values()) for rows in lists for row in rows)
        if settings.negatives == "weighted":
            shares = [[settings.entity_weights[e] for e in members] for members in self.members]
            self.aliases = [alias_table(share) if any(share) else None for share in shares]
        self.row_sides = self.sides if self.flat else self.replaced
        self.known = None if settings.known is None else set(map(tuple, settings.known.tolist()))

    def step(self, epoch, step):
        """The whole step in each layout, as {layout: {field: array}}, where "ipu" is yet to be merged."""
        settings = self.settings
        picked, masks = self._picks(epoch, step)
        picked, *doubled = (np.concatenate([a] * (1 + settings.duplicate), -1) for a in (picked, *masks.values()))
        rows = picked.reshape(settings.batches_per_step, self.n_shard, -1)
        both = dict(zip(masks, doubled))
        if settings.triple_idx:
            both["triple_idx"] = picked
        bess, whole = dict(both), {name: array.reshape(rows.shape) for name, array in both.items()}

        for column, name in enumerate(["head", "relation", "tail"]):
            if name != self.graph.dummy:
                ids = _look_up([triple[column] for triple in self.triples], picked)
                whole[name] = ids.reshape(rows.shape)
                bess[name] = _look_up(self.local_of, ids) if column in self.local_columns else ids
        if self.graph.mode == "ht_shardpair":
            bess["tail"] = bess["tail"].swapaxes(1, 2)
        whole["corrupt_head"] = np.broadcast_to(np.equal(self.replaced, HEAD), rows.shape)
        if settings.smoothing is not None:
            bess["triple_weight"] = whole["triple_weight"] = self._weights(rows)
        if settings.sort_idx:
            bess["negative_sort_idx"] = whole["negative_sort_idx"] = self._sort_orders(rows)

        if settings.negatives != "none":
            local, usable = self._negatives(epoch, step, picked, rows)
            ids = np.full(local.shape, FREE)
            for place in zip(*np.nonzero(local != FREE)):
                members = self.members[self._source(place[1], place[3])]
                ids[place] = members[local[place]]
            bess["negative"], whole["negative"] = self._as_gathered(local), ids.reshape(*ids.shape[:3], -1)
            if self.known is not None:
                usable = self._filtered(rows, ids, np.ones_like(ids) if usable is None else usable)
            if usable is not None:
                bess["negative_mask"] = self._as_gathered(usable) if settings.mask_on_gather else usable
                whole["negative_mask"] = usable.reshape(*usable.shape[:3], -1)
        return {"bess": bess, "ipu": bess, "global": whole}

    def positions(self, epoch, step):
        """The `idx` that a user's `sample_triples` is given."""
        places = range(step * self.per_step, (step + 1) * self.per_step)
        key, length = derive_key("positions", self.settings.seed, epoch), self.n_steps * self.per_step
        return [permuted(key, 0, length, place) if self.settings.shuffle else place for place in places]

    def _picks(self, epoch, step):
        """Rows of the partitioned set, [batch, shard, (shard,) triple], and masks of that shape."""
        settings, seed = self.settings, self.settings.seed
        shape = settings.batches_per_step, *self.counts.shape, self.per_partition
        if callable(settings.positives):
            rng = _rng("sample_triples", seed, epoch, step)
            masks = settings.positives(self.positions(epoch, step), rng, self.counts, self.offsets, shape)
            return np.where(self.counts[..., None] > 0, masks.pop("sample_idx"), FREE), masks
        rows, real = np.full(shape, FREE), np.zeros(shape, bool)
        for partition, home in enumerate(np.ndindex(self.counts.shape)):
            count = int(self.counts[home])
            for number in range(self.per_step if count else 0):
                position = step * self.per_step + number
                if settings.positives == "random":
                    position = draw((derive_key("positives", seed, epoch), partition, 0, step), number, count)
                elif settings.shuffle:
                    key = derive_key("shuffle", seed, epoch)
                    position = permuted(key, partition, self.n_steps * self.per_step, position)
                place = number // self.per_partition, *home, number % self.per_partition
                rows[place], real[place] = self.offsets[home] + position % count, position < count
        return rows, {} if settings.positives == "random" else {"triple_mask": real}

    def _weights(self, rows):
        fronts, backs = Counter((h, r) for h, r, _ in self.triples), Counter((r, t) for _, r, t in self.triples)
        each = [(fronts[h, r] + backs[r, t] + self.settings.smoothing) ** -0.5 for h, r, t in self.triples]
        weights = np.where(rows == FREE, 0, _look_up(each, rows))
        for device in weights.reshape(-1, rows.shape[-1]):
            if device.any():
                device *= self.settings.shard_bs / device.sum()
        return weights

    def _source(self, scorer, lane):
        return scorer if self.settings.local else lane

    def _as_gathered(self, scored):
        """[batch, scorer, row, lane, negative] to the axes of the `negative` field."""
        return scored.transpose((0, 1, 3, 2, 4) if self.settings.local else (0, 3, 1, 2, 4))

    def _negatives(self, epoch, step, picked, rows):
        """Local ids and, if there is a mask, which are usable. Both are [batch, scorer, row, lane, negative]."""
        settings, n_rows = self.settings, len(self.row_sides)
        shape = settings.batches_per_step, self.n_shard, n_rows, self.n_shard, self.width
        if callable(settings.negatives):
            rng = _rng("negative sampler", settings.negative_seed, epoch, step)
            given = settings.negatives(picked.clip(0), rng, self._as_gathered(np.empty(shape)).shape)
            ids, sizes = given["negative_entities"], np.reshape(list(map(len, self.members)), (-1, 1, 1, 1))
            ids = np.where(ids < sizes, ids, FREE).transpose((0, 1, 3, 2, 4) if settings.local else (0, 2, 3, 1, 4))
            return ids, given["negative_mask"].astype(int) if "negative_mask" in given else None

        ids, usable = np.full(shape, FREE), np.zeros(shape, int)
        keys = [derive_key(purpose, settings.negative_seed, epoch) for purpose in ("negatives", "coins")]
        for place in np.ndindex(shape[:-1]):
            batch, scorer, slot, lane = place
            side, row = self.row_sides[slot], 0 if self.flat else rows[batch, scorer, slot]
            source, target = (scorer, lane) if settings.local else (lane, scorer)
            if row == FREE and settings.negatives in ("typed", "candidates"):
                usable[place] = FREE
                continue
            if settings.negatives == "candidates":
                found = [self.local_of[e] for e in self._candidates(row, side) if self.shard_of[e] == source]
            else:
                first = (target * n_rows + slot) * self.width
                streams = [(key, source, batch, step) for key in keys]
                found = self._drawn(source, row, side, streams, range(first, first + self.width))
            ids[place][: len(found)], usable[place][: len(found)] = found, 1
        return ids, usable if self._has_mask() else None

    def _drawn(self, source, row, side, streams, numbers):
        members = self.members[source]
        if self.settings.negatives == "typed":
            members = [e for e in members if self._type_of(e) == self._type_of(self.triples[row][side])]
        if not members or (self.settings.negatives == "weighted" and self.aliases[source] is None):
            return []
        drawn = [self.local_of[members[draw(streams[0], number, len(members))]] for number in numbers]
        if self.settings.negatives != "weighted":
            return drawn
        table, coins = self.aliases[source], [draw(streams[1], number, COIN_SIDES) for number in numbers]
        return [entity if coin < table[entity][0] else table[entity][1] for entity, coin in zip(drawn, coins)]

    def _type_of(self, entity):
        return sum(first <= entity for first in self.graph.type_firsts) - 1

    def _has_mask(self):
        if self.settings.negatives == "typed":
            return any(len(set(map(self._type_of, members))) < len(self.graph.type_firsts) for members in self.members)
        if self.settings.negatives == "weighted":
            return None in self.aliases
        return self.settings.negatives == "candidates" or not all(self.members)

    def _candidates(self, row, side):
        lists = self.settings.candidates[side]
        return lists[0 if len(lists) == 1 else self.input_rows[row]].tolist()

    def _sort_orders(self, rows):
        orders = np.full((*rows.shape, self.settings.candidates[self.sides[0]].shape[1]), FREE)
        for place in zip(*np.nonzero(rows != FREE)):
            shards = [self.shard_of[e] for e in self._candidates(rows[place], self.replaced[place[-1]])]
            orders[place] = sorted(range(len(shards)), key=shards.__getitem__)
        return orders

    def _filtered(self, rows, ids, usable):
        mask = np.full((*rows.shape, *ids.shape[3:]), FREE)
        for batch, scorer, slot in zip(*np.nonzero(rows != FREE)):
            side, triple = self.replaced[slot], self.triples[rows[batch, scorer, slot]]
            own = batch, scorer, self.sides.index(side) if self.flat else slot
            corrupted = [(*triple[:side], e, *triple[side + 1 :]) for e in ids[own].ravel().tolist()]
            unknown = np.reshape([candidate not in self.known for candidate in corrupted], ids.shape[3:])
            mask[batch, scorer, slot] = usable[own] * unknown
        return mask

    def assert_matches(self, batch, step, layout="bess", rank=0, world_size=1, fields=None):
        """Compares a loader's batch with its rank's part of what `step` returned."""
        assert sorted(batch.keys()) == sorted(fields or step[layout])
        n_own = self.n_shard // world_size
        for name, tensor in batch.items():
            found, wanted = tensor.numpy(), step[layout][name][:, rank * n_own : (rank + 1) * n_own]
            wanted = wanted.reshape(-1, *wanted.shape[2:]) if layout == "ipu" else wanted
            where = f"{name} at {batch.position}, {layout} layout, rank {rank} of {world_size}"
            assert (found.shape, found.dtype) == (wanted.shape, DTYPES.get(name, bool)), where
            assert tensor.is_contiguous(), where
            if name == "triple_weight":
                assert np.allclose(found, wanted, rtol=1e-6, atol=0), where
                continue
            # Any byte but 0 or 1 in a mask is memory that nobody wrote.
            found = found.view(np.uint8) if found.dtype == bool else found
            assert ((found == wanted) | (wanted == FREE)).all(), where
            assert 0 <= found.min() <= found.max() < self._limit(name, layout, found), where

    def _limit(self, name, layout, found):
        sharding = self.graph.sharding
        if name in ("head", "tail", "negative"):
            is_local = name == "negative" or (HEAD if name == "head" else TAIL) in self.local_columns
            return sharding.max_entity_per_shard if is_local and layout != "global" else sharding.n_entity
        limits = {"relation": self.graph.n_relation, "triple_idx": len(self.triples)}
        return found.shape[-1] if name == "negative_sort_idx" else limits.get(name, 2)


def _look_up(table, rows):
    return np.where(rows == FREE, FREE, np.array(table)[rows])


def _rng(purpose, seed, epoch, step):
    return np.random.default_rng(derive_key(purpose, seed, epoch, step) % 2**64)
