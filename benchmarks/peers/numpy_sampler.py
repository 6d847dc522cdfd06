"""Sharded batches from whole-array NumPy, written as someone who knows it well would."""

from __future__ import annotations

import numpy as np
import torch

import raykg
from benchmarks.harness.timing import Batch
from benchmarks.harness.workloads import Workload
from raykg.kernels.kernel import Array


class NumpySampler:
    """Steps with a workload's shapes and cost. Threads can share one, if each step has its own generator.

    It is spared some work. Blocks are taken to be equally long, so no row is padding. The shuffle is made once, in
    advance. Negatives come from the local ids that all shards have, which is one range, or one for each type.
    """

    def __init__(self, triples: raykg.PartitionedTripleSet, workload: Workload) -> None:
        sharding, n_shard = triples.sharding, triples.sharding.n_shard
        self._workload, self._triples = workload, triples.triples
        self._shape = workload.batches_per_step, n_shard, n_shard, workload.shard_bs // n_shard
        self._negative_shape = *self._shape[:3], 1 if workload.flat else workload.shard_bs, workload.n_negative

        self._block_length = len(triples) // n_shard**2
        self._block_starts = np.arange(n_shard**2).reshape(n_shard, n_shard, 1) * self._block_length
        n_batch, *_, width = self._shape
        epoch_shape = max(self._block_length // (n_batch * width), 1), n_batch, 1, 1, width
        self._epoch = np.resize(np.random.default_rng(0).permutation(self._block_length), epoch_shape)
        self._constants = {"triple_mask": torch.ones(self._shape, dtype=torch.bool)} if workload.rigid else {}

        self._n_local = int(sharding.shard_counts.min())
        self._tail_types = triples.types[:, 1].astype(np.int8)
        firsts = sharding.entity_type_offsets.max(0)
        ends = (sharding.entity_type_offsets + sharding.entity_type_counts).min(0)
        self._type_firsts, self._type_sizes = firsts.astype(np.int32), (ends - firsts).astype(np.float32)

    def step(self, number: int, rng: np.random.Generator) -> Batch:
        if self._workload.rigid:
            rows = self._block_starts + self._epoch[number % len(self._epoch)]
        else:
            rows = self._block_starts + rng.integers(self._block_length, size=self._shape, dtype=np.int32)
        ids = self._triples.take(rows, axis=0)  # several times as fast as indexing
        fields = {
            "head": ids[..., 0],
            "relation": ids[..., 1],
            "tail": ids[..., 2].swapaxes(1, 2),
            "negative": self._negatives(rows, rng),
        }
        tensors = {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in fields.items()}
        return {**tensors, **self._constants}

    def _negatives(self, rows: Array, rng: np.random.Generator) -> Array:
        if not self._workload.typed:
            return rng.integers(self._n_local, size=self._negative_shape, dtype=np.int32)
        # `integers` is slow with an array of bounds. Scaled floats are quick, and only a little biased.
        types = self._tail_types.take(rows).reshape(len(rows), 1, rows.shape[1], -1, 1)
        draws = rng.random(self._negative_shape, np.float32)
        draws *= self._type_sizes.take(types)
        negatives = draws.astype(np.int32)
        negatives += self._type_firsts.take(types)
        return negatives
