"""Which triples a run of steps takes from each partition."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.positives import Picks, draw_positions, place
from raykg.kernels.streams import derive_key
from raykg_actors.plans import Run

# In `Run.user_results`: int32 [batch, partition, triple], the positions that a user's `sample_triples` chose.
USER_POSITIONS = "_positions"


@dataclass(frozen=True, eq=False)
class Picker:
    """Chooses triples from the partitions' sizes alone, so any actor, or a consumer, can repeat the choice."""

    counts: Array
    """int64 [partition], flat."""
    per_partition: int
    batches_per_step: int
    seed: int
    length: int | None
    """The padded length of a partition, of which an epoch visits every position. None draws with replacement."""

    def pick(self, run: Run, partitions: Array, copies: int = 1) -> Picks:
        """With two `copies`, the triple axis is joined to a copy of itself."""
        return place(self._positions(run, partitions), self.counts[partitions], self.per_partition, copies)

    def _positions(self, run: Run, partitions: Array) -> Array:
        """int32 [partition, batch * triple]"""
        if USER_POSITIONS in run.user_results:
            chosen = run.user_results[USER_POSITIONS][:, partitions]
            return chosen.swapaxes(0, 1).reshape(len(partitions), -1).copy()
        per_step = self.batches_per_step * self.per_partition
        first, count = run.step * per_step, run.n_steps * per_step
        if self.length is None:
            out = np.empty((len(partitions), run.n_steps, per_step), np.int32)
            key = derive_key("positives", self.seed, run.epoch)
            draw_positions(out, key, run.step, partitions, self.counts[partitions].astype(np.int32))
            return out.reshape(len(partitions), count)
        if run.shuffle:
            return permuted(derive_key("shuffle", self.seed, run.epoch), partitions, self.length, first, count)
        return np.tile(np.arange(first, first + count, dtype=np.int32), (len(partitions), 1))
