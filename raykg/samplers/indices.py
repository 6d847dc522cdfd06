"""The lists of positions by which a torch DataLoader asks a batch sampler for a step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import List, NamedTuple

import numpy as np

from raykg.graph.digest import digest
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key


class StepIndices(List[int]):
    """A list that knows its step, so that the step's batch is the same in whichever process it is made.

    A plain list counts as step 0 of an epoch of its own, numbered by the list's contents.
    """

    def __init__(self, positions: Iterable[int], epoch: int, step: int, shuffle: bool, plain: bool = False) -> None:
        super().__init__(positions)
        self.epoch, self.step, self.shuffle, self.plain = epoch, step, shuffle, plain

    @classmethod
    def of(cls, idx: Iterable[int]) -> StepIndices:
        """Returns `idx` if it knows its step, and otherwise numbers it by its contents."""
        if isinstance(idx, StepIndices):
            return idx
        positions = np.asarray(idx).reshape(-1)
        if positions.dtype.kind not in "iu":
            raise TypeError(f"idx must be a list of integer positions, not of {positions.dtype}")
        return cls(positions.tolist(), -abs(derive_key(digest(positions.astype(np.int64)))) - 1, 0, False, plain=True)


class Epoch(NamedTuple):
    """How a sampler's epoch is cut into steps."""

    n_steps: int
    step_size: int | None
    """The positions in a step's list. None if the list is only the step's number."""
    seed: int

    def indices(self, epoch: int, step: int, shuffle: bool) -> StepIndices:
        """The list that `sample_triples` is given for a step."""
        size = self.step_size
        if size is None:
            return StepIndices([step], epoch, step, shuffle)
        if not shuffle:
            return StepIndices(range(step * size, (step + 1) * size), epoch, step, shuffle)
        key = derive_key("positions", self.seed, epoch)
        positions = permuted(key, np.zeros(1), self.n_steps * size, step * size, size)
        return StepIndices(positions[0].tolist(), epoch, step, shuffle)
