"""A batch sampler under a plain torch DataLoader: the order of its steps, and making one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import List

import numpy as np
import torch
from torch.utils.data import Sampler

from raykg import checks
from raykg.batches.plan import Plan
from raykg.bess.user_code import Epoch, StepIndices
from raykg.collation.sample_list import SampleList, step_batch
from raykg.kernels.kernel import Array
from raykg.ranks import distributed_rank
from raykg_actors.hosts import Rank, Run, fill


class StepOrder(Sampler[List[int]]):
    """Yields one index list a step. Each iteration runs `epoch`, and adds one to it. `rank` is None if not given."""

    def __init__(self, steps: Epoch, shuffle: bool, rank: Rank | None) -> None:
        self._steps, self._shuffle, self._rank = steps, checks.flag("shuffle", shuffle), rank
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`."""
        self.epoch = checks.integer("epoch", epoch)

    def __len__(self) -> int:
        return self._steps.n_steps

    def __iter__(self) -> Iterator[list[int]]:
        # A generator claims its epoch only at the first next(); torch calls iter() twice.
        epoch, self.epoch = self.epoch, self.epoch + 1
        for step in range(len(self)):
            if self._rank is None and (n_ranks := distributed_rank().world_size) > 1:
                raise ValueError(
                    f"torch.distributed has {n_ranks} ranks, but get_dataloader_sampler was not told its rank, so all "
                    "would get the same batches. Pass both rank and world_size, for each rank to get its own shards. "
                    "Or pass world_size=1, if you, Lightning or Accelerate divide whole steps among the ranks"
                )
            indices = self._steps.indices(epoch, step, self._shuffle)
            indices.rank = self._rank or Rank()
            yield indices


class SingleSteps:
    """Runs a plan in this process, into fresh memory."""

    def __init__(self, plan: Plan) -> None:
        assert plan.source is not None
        self._plan, shards = plan, range(plan.source.n_shard)
        self._workers = [plan.worker(shard).open(plan.source.partition(shard)) for shard in shards]

    def batch(self, idx: StepIndices, user_results: Mapping[str, Array]) -> SampleList:
        """Makes the step that `idx` names, given what the user's code returned for it."""
        plan, run = self._plan, Run(idx.epoch, idx.step, 1, idx.shuffle, user_results)
        arrays = {name: np.empty(*spec) for name, spec in plan.layout.arrays(plan.fields, idx.rank).items()}
        fill(self._workers, arrays, run, idx.rank)
        views = plan.layout.split(plan.shown, arrays, run, idx.rank).views
        fields = {name: torch.from_numpy(array) for name, (array,) in views.items()}
        if idx.plain:
            return SampleList(fields)
        return step_batch(SampleList, fields, (idx.epoch, idx.step), plan.layout.notes(idx.rank))
