"""The layout of plain batches, and what its stages are given to work with.

Batch j takes the rows from `j * batch_size` on, in the epoch's order. A *position* is the first batch of a round, in
which each rank gets one batch. In a slot, each batch has a cell for each field, and fills the front of it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raykg.batches.layout import FilledRun, Layout
from raykg.batches.stage import Field, Stage, Work
from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.plans import Rank, Run
from raykg_actors.slots import ArraySpec, Stripes

_PART_BYTES = 1 << 20  # enough to hide Python, and still in the cache when the next stage reads it


@dataclass(frozen=True)
class PlainLayout(Layout):
    """Cuts each epoch's order of `n_rows` rows into flat batches, which the ranks take in turns."""

    n_rows: int
    batch_size: int
    drop_last: bool
    seed: int
    id_dtype: str

    kind: ClassVar[str] = "plain"
    counters: ClassVar[tuple[str, ...]] = ("triples", "bytes")

    def __post_init__(self) -> None:
        vars(self).update(n_shard=1, batches_per_step=1, n_steps=-(-self.n_rows // self.batch_size))

    @property
    def most_rows(self) -> int:
        """The rows in the largest batch."""
        return min(self.batch_size, self.n_rows)

    def per_row(self, dtype: str, *shape: int) -> Field:
        """A field with a value, or an array of that `shape`, for each row."""
        return Field((self.most_rows, *shape), dtype, per_row=(1, *[0] * len(shape)))

    def shape(self, field: Field, size: int) -> tuple[int, ...]:
        """The field's shape in a batch of `size` rows."""
        missing = self.most_rows - size
        return tuple(n - each * missing for n, each in zip(field.shape, field.per_row or [0] * len(field.shape)))

    def shards(self, rank: Rank) -> range:
        return range(1)

    def steps(self, first: int, rank: Rank) -> range:
        end = self.n_rows // self.batch_size - rank.world_size + 1 if self.drop_last else self.n_steps
        return range(first, end, rank.world_size)

    def batch_numbers(self, steps: range, rank: Rank) -> Iterable[int]:
        return ((step + rank.number) % self.n_steps for step in steps)

    def arrays(self, fields: Mapping[str, Field], rank: Rank) -> dict[str, ArraySpec]:
        return {name: ArraySpec((1, math.prod(field.shape)), field.dtype) for name, field in fields.items()}

    def divide(self, work: Work[Any]) -> Iterator[PlainWork]:
        numbers, sizes = self._batches(work.run, work.rank)
        n_even = len(numbers) - int(sizes[-1] != sizes[0])  # only the batch of a rank's last round can be short
        at_once = max(_PART_BYTES * len(numbers) // max(sum(each.nbytes for each in work.out.arrays.values()), 1), 1)
        ends = sorted({*range(at_once, n_even, at_once), n_even, len(numbers)})
        for first, end in zip([0, *ends], ends):
            yield PlainWork(**vars(work), cells=slice(first, end), numbers=numbers[first:end], size=int(sizes[first]))

    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        _, sizes = self._batches(run, rank)
        views: dict[str, Iterable[Array]] = {}
        n_bytes = np.zeros(run.n_steps, np.int64)
        for name, field in fields.items():
            cells, last = arrays[name], self.shape(field, sizes[-1])
            if field.length_field:
                shapes: Sequence[Any] = [(*field.shape[:-1], n) for n in arrays[field.length_field][:, 0].tolist()]
                views[name] = map(_front, cells, shapes)
                n_bytes += np.prod(shapes, axis=1) * cells.itemsize
            else:
                views[name] = itertools.chain(cells.reshape(run.n_steps, *field.shape)[:-1], [_front(cells[-1], last)])
                n_bytes[:-1] += cells[0].nbytes
                n_bytes[-1] += math.prod(last) * cells.itemsize
        return FilledRun(views, np.stack([sizes, n_bytes], axis=1))

    def _batches(self, run: Run, rank: Rank) -> tuple[Array, Array]:
        """The number of each of the rank's batches in a run, and its rows."""
        numbers = (run.step + rank.number + rank.world_size * np.arange(run.n_steps, dtype=np.int64)) % self.n_steps
        return numbers, np.minimum(self.n_rows - numbers * self.batch_size, self.batch_size)


def _front(cell: Array, shape: tuple[int, ...]) -> Array:
    return cell[: math.prod(shape)].reshape(shape)


@dataclass(eq=False)
class PlainWork(Work[PlainLayout]):
    """Some batches of a run, all with `size` rows. Arrays here start with the axis [batch]."""

    cells: slice
    """Where they are in the slot."""
    numbers: Array
    """int64: which batches of the epoch they are."""
    size: int

    @cached_property
    def rows(self) -> Array:
        """int32 [batch, row]: the rows that they serve."""
        layout, firsts = self.layout, self.numbers * self.layout.batch_size
        if not self.run.shuffle:
            return np.asarray(firsts[:, None] + np.arange(self.size), np.int32)
        return permuted(self.key("order"), np.zeros(len(firsts)), layout.n_rows, firsts, self.size)

    def key(self, purpose: str, *numbers: int) -> int:
        """The key of this epoch's random streams for one purpose."""
        return derive_key(f"plain {purpose}", self.layout.seed, self.run.epoch, *numbers)

    def read(self, field: str) -> Array:
        """A field that an earlier stage has written. The stage must name it in `reads`."""
        shape = self.layout.shape(self.fields[field], self.size)
        return self.out.arrays[field][self.cells, : math.prod(shape)].reshape(len(self.numbers), *shape)

    def claim(self, field: str) -> Array:
        """A field's contiguous array, all of which the caller must write."""
        self.out.claim(field, self.cells)
        return self.read(field)

    def put(self, field: str, values: Any) -> None:
        """Writes a field, if it is wanted."""
        if field in self:
            self.claim(field)[...] = values

    def claim_varying(self, field: str, batch: int, length: int) -> Array:
        """One batch's array of a field that has a `length_field`, whose value the caller must also write."""
        shape, cell = (*self.fields[field].shape[:-1], length), self.cells.start + batch
        start = np.array([cell * self.out.arrays[field].shape[1]])
        self.out.claim_stripes(field, Stripes(start, start + math.prod(shape)))
        return _front(self.out.arrays[field][cell], shape)


PlainStage = Stage[PlainLayout, PlainWork]
