"""`self.rng` in a user's sampler: a generator that depends on the step alone, in whichever thread the step is made."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from raykg.kernels.streams import derive_key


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
