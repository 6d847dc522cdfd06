"""What every distribution of negatives has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.served import ServedRows
from raykg.kernels.kernel import Array

# The fields that say which entity a row's negatives replace.
REPLACED = ("head", "tail", "corrupt_head")


class Drawer(ABC):
    """A distribution as actors run it, for one graph. It has its own copy of whatever the user gave."""

    reads: tuple[str, ...] = ()
    """The fields that it reads."""

    @abstractmethod
    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        """Fills contiguous `out`: [batch, row, negative], or [batch, negative] if the negatives are shared.

        `place` is the distribution's place in the user's list, which keys its random stream.
        """

    def log_prob(self, work: PlainWork, ids: Array) -> Any:
        """The log of the chance of each of `ids`, in any shape that broadcasts to theirs."""
        raise NotImplementedError


class Distribution(ABC):
    """A way to choose negatives. Give one, or a list of them, to `TripleLoader` as `negatives`.

    Attributes:
        n: How many negatives it draws for each row or, if they are shared, for each batch.
        shared: Whether all the rows of a batch share them, in `shared_negative`.
    """

    has_log_prob = True
    columns_per_row = 0
    """How many negatives it adds to `n` for each row of a batch."""

    def __init__(self, n: int, shared: bool = False) -> None:
        self.n = checks.integer(f"the n of {type(self).__name__}", n, 1, checks.MAX_ID)
        self.shared = checks.flag("shared", shared)

    @abstractmethod
    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        """Returns what a loader of these rows sends to its actors. It raises a ValueError if they do not suit it."""

    def settings(self) -> dict[str, Any]:
        """What a saved position knows it by, beyond its repr, as JSON values."""
        return {}

    def __repr__(self) -> str:
        """Also a part of a loader's fingerprint, so it must not change."""
        return f"{type(self).__name__}({self.n}{', shared=True' * self.shared})"


def replaced_entities(work: PlainWork) -> Array:
    """[batch, row]: the entity that each row's negatives replace."""
    return np.where(work.read("corrupt_head"), work.read("head"), work.read("tail"))


def as_array(name: str, values: Any) -> Array:
    """A list, an array, or a tensor on any device, as a NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return checks.rectangular(name, values)
