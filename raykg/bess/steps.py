"""What a user's sampler is given for a step: its lists of positions, and a generator that depends on the step alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, List, NamedTuple

import numpy as np

from raykg.ids.digest import digest
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.plans import Rank


class StepIndices(List[int]):
    """A list that knows its step, so that the step's batch is the same in whichever process it is made.

    A plain list counts as step 0 of an epoch of its own, numbered by the list's contents.
    """

    rank = Rank()
    """Whose shards the batch is to have."""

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


class _Step(NamedTuple):
    numbers: tuple[int, ...]
    generators: dict[int, tuple[Any, np.random.Generator]]
    """By each sampler's id, with the sampler itself, so that the id stays its own."""


_RUNNING: ContextVar[_Step | None] = ContextVar("raykg step", default=None)


def keyed_rng(purpose: str, *numbers: int) -> np.random.Generator:
    """A new generator that depends on its arguments alone."""
    return np.random.default_rng(derive_key(purpose, *numbers) % 2**64)


@contextlib.contextmanager
def making_step(*numbers: int) -> Iterator[None]:
    """Inside this block, every sampler that this thread uses has a generator of its own, keyed by `numbers`."""
    token = _RUNNING.set(_Step(numbers, {}))
    try:
        yield
    finally:
        _RUNNING.reset(token)


class StepRng:
    """The `rng` attribute. Outside `making_step` it is an ordinary one.

    Samplers that a user's sampler calls are told apart by their seeds and by the order in which they are first used.
    """

    def __get__(self, sampler: Any, owner: type | None = None) -> np.random.Generator:
        step = _RUNNING.get()
        if sampler is None:
            return self  # type: ignore[return-value]
        if step is None:
            if "rng" not in vars(sampler):
                self.__set__(sampler, np.random.default_rng(sampler.seed))
            return vars(sampler)["rng"]  # type: ignore[no-any-return]
        if id(sampler) not in step.generators:
            self.__set__(sampler, keyed_rng("inner sampler", sampler.seed, len(step.generators), *step.numbers))
        return step.generators[id(sampler)][1]

    def __set__(self, sampler: Any, generator: np.random.Generator) -> None:
        step = _RUNNING.get()
        if step is None:
            vars(sampler)["rng"] = generator
        else:
            step.generators[id(sampler)] = sampler, generator
