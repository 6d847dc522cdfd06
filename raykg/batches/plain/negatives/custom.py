"""Negatives from a user's own function."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from raykg import checks
from raykg.batches.plain.layout import PlainWork
from raykg.batches.plain.negatives.distribution import Distribution, Drawer, as_array
from raykg.batches.plain.served import ServedRows
from raykg.batches.plain.triples import IDS
from raykg.caching import cached_property
from raykg.kernels.kernel import Array


class Custom(Distribution):
    """Draws with your own function, which runs in an actor. A loader pickles it, with whatever it refers to.

    Args:
        n: How many negatives the function gives each row.
        draw: `draw(batch, rng)` returns entity ids, [row, n]. `batch` maps `head`, `relation` and `tail` (int64),
            `corrupt_head` and the extra columns to NumPy arrays of the whole batch. `rng` is a NumPy generator keyed
            by the seed, the epoch, the batch and this distribution's place in the list. The function must take its
            random numbers from `rng` and keep no state, or batches will depend on which actor makes them.
    """

    has_log_prob = False

    def __init__(self, n: int, draw: Callable[[Mapping[str, Array], np.random.Generator], Any]) -> None:
        super().__init__(n)
        if not callable(draw):
            raise TypeError(f"draw must be a function of (batch, rng), not {type(draw).__name__}")
        self.draw = draw

    def drawer(self, served: ServedRows, corrupt: str) -> Drawer:
        try:
            pickled = cloudpickle.dumps(self.draw)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(f"Custom's draw is sent to actors, so it must pickle, and it does not: {error}") from error
        # As an array, which all the actors on a node share.
        return _CustomDrawer(np.frombuffer(pickled, np.uint8), (*IDS, "corrupt_head", *served.dtypes), served.n_entity)


class _CustomDrawer(Drawer):
    def __init__(self, pickled: Array, reads: tuple[str, ...], n_entity: int) -> None:
        self._pickled, self.reads, self._n_entity = pickled, reads, n_entity

    @cached_property
    def _function(self) -> Any:
        return _PrivateClasses(io.BytesIO(self._pickled.data)).load()

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        fields = {
            name: work.read(name).astype(np.int64 if name in IDS else work.fields[name].dtype) for name in self.reads
        }
        for batch, number in enumerate(work.numbers.tolist()):
            rng = np.random.default_rng(work.key("custom", place, number) % 2**64)
            drawn = self._function({name: values[batch] for name, values in fields.items()}, rng)
            what = f"what Custom's draw returns for batch {number}"
            out[batch] = checks.ids(what, as_array(what, drawn), out.shape[1:], self._n_entity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CustomDrawer, (self._pickled, self.reads, self._n_entity)


class _PrivateClasses(pickle.Unpickler):
    """Makes a new class for each one that cloudpickle has copied, as it does those of a script or a notebook.

    Left to itself, cloudpickle finds the original by an id, and gives it the copy's attributes and methods. The user's
    own class would then go on seeing the global variables as they were when it was pickled.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return lambda *arguments: found(*arguments[:-2], None, arguments[-1])  # the last but one is that id
        return found
