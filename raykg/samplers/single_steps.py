"""A batch sampler under a plain torch DataLoader: the order of its steps, and making one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, List

import numpy as np
import torch
from torch.utils.data import Sampler

from raykg import checks
from raykg.collation.sample_list import SampleList, step_batch
from raykg.samplers.indices import StepIndices
from raykg.samplers.user_code import checked_picks
from raykg_actors.channels import InlineDeployment
from raykg_actors.plans import Run

if TYPE_CHECKING:
    from raykg.samplers.batch import ShardedBatchSampler


class StepOrder(Sampler[List[int]]):
    """Yields one index list a step. Each iteration runs `epoch`, and adds one to it."""

    def __init__(self, sampler: ShardedBatchSampler, shuffle: bool) -> None:
        self._sampler, self._shuffle = sampler, checks.flag("shuffle", shuffle)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`."""
        self.epoch = checks.integer("epoch", epoch)

    def __len__(self) -> int:
        return self._sampler._n_steps

    def __iter__(self) -> Iterator[list[int]]:
        # A generator claims its epoch only at the first next(); torch calls iter() twice.
        epoch, self.epoch = self.epoch, self.epoch + 1
        for step in range(len(self)):
            yield self._sampler._indices(epoch, step, self._shuffle)


class SingleSteps:
    """Runs a sampler's plan in this process, into fresh memory."""

    def __init__(self, sampler: ShardedBatchSampler) -> None:
        self._sampler, self._shards = sampler, range(sampler.n_shard)
        self._plan, tables, extra, _ = sampler._job("bess", None)
        partitions = {shard: sampler._source._partition(shard) for shard in self._shards}
        self._deployment = InlineDeployment(self._plan, partitions, tables, extra)

    def batch(self, idx: StepIndices) -> SampleList:
        sampler = self._sampler
        if idx.step >= sampler._n_steps:
            raise IndexError(f"idx is step {idx.step}, but an epoch has {sampler._n_steps}; is it another sampler's?")
        given = sampler._user_code.step(idx) if sampler._user_code else {}
        if idx.plain and not sampler._overrides_picks:
            given.update(checked_picks(sampler, sampler.sample_triples(idx))[1])
        arrays = {name: np.empty(*field) for name, field in self._plan.fields(self._shards).items()}
        self._deployment.fill(arrays, Run(idx.epoch, idx.step, 1, idx.shuffle, given), self._shards, self._shards)
        fields = {name: torch.from_numpy(array) for name, (array,) in self._plan.split(arrays, 1).items()}
        return SampleList(fields) if idx.plain else step_batch(SampleList, fields, (idx.epoch, idx.step))
