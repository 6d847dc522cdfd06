"""Sampler settings that stand for the ways in which trainers are fed."""

from __future__ import annotations

from typing import NamedTuple

import raykg


class Workload(NamedTuple):
    shard_bs: int
    batches_per_step: int
    n_negative: int
    """From each shard."""
    scheme: str
    rigid: bool = True
    flat: bool = False
    typed: bool = False
    filtered: bool = False

    def rows_per_step(self, n_shard: int) -> int:
        return self.batches_per_step * n_shard * self.shard_bs

    def sampler(self, triples: raykg.PartitionedTripleSet) -> raykg.ShardedBatchSampler:
        kind = raykg.RigidShardedBatchSampler if self.rigid else raykg.RandomShardedBatchSampler
        draws = self._draws(triples)
        negatives = raykg.FilteredNegativeSampler(draws) if self.filtered else draws
        return kind(triples, negatives, self.shard_bs, self.batches_per_step, seed=0)

    def _draws(self, triples: raykg.PartitionedTripleSet) -> raykg.ShardedNegativeSampler:
        count, sharding = self.n_negative, triples.sharding
        common = {"seed": 0, "corruption_scheme": self.scheme, "local_sampling": False}
        if self.typed:
            return raykg.TypeBasedShardedNegativeSampler(triples.types, count, sharding, **common)
        return raykg.RandomShardedNegativeSampler(count, sharding, flat_negative_format=self.flat, **common)


WORKLOADS = {
    "shared": Workload(512, 100, 32, "t", rigid=False, flat=True),
    "rigid": Workload(240, 48, 1, "ht"),
    "wide": Workload(512, 8, 64, "t"),
    "typed": Workload(512, 8, 64, "ht", typed=True),
    "small": Workload(512, 1, 32, "t", flat=True),
}
