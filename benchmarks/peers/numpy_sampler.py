"""Sharded batches from whole-array NumPy, the usual way to make them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset

import raykg
from benchmarks.harness.timing import Batch
from benchmarks.harness.workloads import Workload
from raykg.kernels.kernel import Array


class NumpySampler(IterableDataset[Batch]):
    """Endless steps with a workload's shapes and cost.

    It is spared some work: blocks are taken to be equally long, so no row is padding, and every epoch has one order.
    """

    def __init__(self, triples: raykg.PartitionedTripleSet, workload: Workload) -> None:
        self._workload, self._sharding = workload, triples.sharding
        self._triples, self._tail_types = triples.triples, np.ascontiguousarray(triples.types[:, 1])
        n_shard = triples.sharding.n_shard
        self._block_length = len(triples) // n_shard**2
        self._block_starts = np.arange(n_shard**2).reshape(n_shard, n_shard, 1) * self._block_length
        self._shape = workload.batches_per_step, n_shard, n_shard, workload.shard_bs // n_shard

    def __iter__(self) -> Iterator[Batch]:
        rng = np.random.default_rng()
        for positions in self._in_turn(rng) if self._workload.rigid else self._at_random(rng):
            rows = self._block_starts + positions
            ids = self._triples[rows]
            fields = {"head": ids[..., 0], "relation": ids[..., 1], "tail": ids[..., 2].transpose(0, 2, 1, 3)}
            if self._workload.rigid:
                fields["triple_mask"] = rows < self._block_starts + self._block_length
            fields["negative"] = self._negatives(rng, rows)
            yield {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in fields.items()}

    def _in_turn(self, rng: np.random.Generator) -> Iterator[Array]:
        n_batch, *_, width = self._shape
        n_step = max(self._block_length // (n_batch * width), 1)
        epoch = np.resize(rng.permutation(self._block_length), (n_step, n_batch, 1, 1, width))
        while True:
            yield from epoch

    def _at_random(self, rng: np.random.Generator) -> Iterator[Array]:
        while True:
            yield rng.integers(self._block_length, size=self._shape)

    def _negatives(self, rng: np.random.Generator, rows: Array) -> Array:
        """The ranges differ within the array, so it is drawn from one wide range and then reduced to each."""
        workload, sharding = self._workload, self._sharding
        shape = *self._shape[:3], 1 if workload.flat else workload.shard_bs, workload.n_negative
        draws = rng.integers(2**31, size=shape).astype(np.int32)
        if not workload.typed:
            return np.asarray(draws % sharding.shard_counts[:, None, None, None], np.int32)
        types = self._tail_types[rows].reshape(len(rows), 1, sharding.n_shard, -1, 1)
        source = np.arange(sharding.n_shard).reshape(-1, 1, 1, 1)
        counts, firsts = sharding.entity_type_counts[source, types], sharding.entity_type_offsets[source, types]
        return np.asarray(draws % counts + firsts, np.int32)
