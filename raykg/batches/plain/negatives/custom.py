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
from raykg_actors import by_value


class Custom(Distribution):
    """Draws with your own function, which runs in an actor. A loader copies it, with whatever it refers to.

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
        file = io.BytesIO()
        try:
            by_value.dump(self.draw, file, cloudpickle)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"Custom's draw is sent to actors with the variables that it uses, so these must pickle: {error}. "
                "Make or import that object inside the function"
            ) from error
        # As an array, which all the actors on a node share.
        pickled = np.frombuffer(file.getvalue(), np.uint8)
        return _CustomDrawer(pickled, (*IDS, "corrupt_head", *served.dtypes), served.n_entity)


class _CustomDrawer(Drawer):
    def __init__(self, pickled: Array, reads: tuple[str, ...], n_entity: int) -> None:
        self._pickled, self.reads, self._n_entity = pickled, reads, n_entity

    @cached_property
    def _function(self) -> Any:
        return by_value.Unpickler(io.BytesIO(self._pickled.data)).load_all()

    def draw(self, work: PlainWork, place: int, out: Array) -> None:
        fields = {
            name: work.read(name).astype(np.int64 if name in IDS else work.fields[name].dtype) for name in self.reads
        }
        for batch, number in enumerate(work.numbers.tolist()):
            rng = np.random.default_rng(work.key("custom", place, number) % 2**64)
            try:
                drawn = self._function({name: values[batch] for name, values in fields.items()}, rng)
            except ModuleNotFoundError as error:
                raise ModuleNotFoundError(
                    f"Custom's draw needs the module {error.name!r}, which is not found where it runs. Install it on "
                    "every node or, if it is your own, import it outside the function, so that it is copied too"
                ) from error
            what = f"what Custom's draw returns for batch {number}"
            out[batch] = checks.ids(what, as_array(what, drawn), out.shape[1:], self._n_entity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CustomDrawer, (self._pickled, self.reads, self._n_entity)
