"""The layout of plain batches, and what its stages are given to work with.

Batch j takes the rows from `j * batch_size` on, in the epoch's order. A *position* is the first batch of a round, in
which each rank gets one batch. In a slot, each batch has a cell for each field, and fills the front of it.

Only the last round depends on the number of ranks. Either its batches stay whole, and the ranks that it leaves out get
the epoch's first batches again; or its rows are dealt evenly, and a rank that it leaves out gets the first row again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raykg.batches.stage import Field, FilledRun, Layout, Stage, Work
from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.plans import Rank, Run
from raykg_actors.slots import ArraySpec, Stripes

_PART_BYTES = 1 << 20  # enough to hide Python, and still in the cache when the next stage reads it


class _Batches(NamedTuple):
    """Some of a rank's batches, as int64 [batch]."""

    numbers: Array
    firsts: Array
    """Where each starts in the epoch's order."""
    sizes: Array


@dataclass(frozen=True)
class PlainLayout(Layout):
    """Cuts each epoch's order of `n_rows` rows into flat batches, which the ranks take in turns."""

    n_rows: int
    batch_size: int
    drop_last: bool
    seed: int
    id_dtype: str
    deals_last_round: bool = False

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
        if self.deals_last_round:
            return range(steps.start + rank.number, steps.stop + rank.number, steps.step)
        return ((step + rank.number) % self.n_steps for step in steps)

    def is_repeat(self, step: int, rank: Rank) -> bool:
        left = self.n_rows - step * self.batch_size if self.deals_last_round else self.n_steps - step
        return rank.number >= left

    def arrays(self, fields: Mapping[str, Field], rank: Rank) -> dict[str, ArraySpec]:
        return {name: ArraySpec((1, math.prod(field.shape)), field.dtype) for name, field in fields.items()}

    def divide(self, work: Work[Any]) -> Iterator[PlainWork]:
        numbers, firsts, sizes = self._batches(work.run, work.rank)
        at_once = max(_PART_BYTES * len(numbers) // max(sum(each.nbytes for each in work.out.arrays.values()), 1), 1)
        for alike in _equal_stretches(sizes):
            for first in range(alike.start, alike.stop, at_once):
                cells = slice(first, min(first + at_once, alike.stop))
                size = int(sizes[first])
                yield PlainWork(**vars(work), cells=cells, numbers=numbers[cells], firsts=firsts[cells], size=size)

    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        sizes = self._batches(run, rank).sizes
        stretches, n_bytes = _equal_stretches(sizes), np.zeros(run.n_steps, np.int64)
        views: dict[str, Iterable[Array]] = {}
        for name, field in fields.items():
            cells = arrays[name]
            if field.length_field:
                shapes: Sequence[Any] = [(*field.shape[:-1], n) for n in arrays[field.length_field][:, 0].tolist()]
                views[name] = map(_front, cells, shapes)
                n_bytes += np.prod(shapes, axis=1) * cells.itemsize
                continue
            parts = [_fronts(cells[alike], self.shape(field, int(sizes[alike.start]))) for alike in stretches]
            views[name] = itertools.chain(*parts)
            for alike, part in zip(stretches, parts):
                n_bytes[alike] += part.nbytes // len(part)
        return FilledRun(views, np.stack([sizes, n_bytes], axis=1))

    def _batches(self, run: Run, rank: Rank) -> _Batches:
        """The rank's batches in a run."""
        numbers = run.step + rank.number + rank.world_size * np.arange(run.n_steps, dtype=np.int64)
        if not self.deals_last_round:
            numbers %= self.n_steps
        firsts = numbers * self.most_rows
        sizes = np.minimum(self.n_rows - firsts, self.most_rows)
        last_round = int(numbers[-1]) - rank.number
        if self.deals_last_round and last_round + rank.world_size >= self.n_steps:
            start = last_round * self.batch_size
            each, n_larger = divmod(self.n_rows - start, rank.world_size)
            size = each + (rank.number < n_larger)
            firsts[-1], sizes[-1] = (start + each * rank.number + min(rank.number, n_larger), size) if size else (0, 1)
        return _Batches(numbers, firsts, sizes)


def _equal_stretches(sizes: Array) -> list[slice]:
    """Cuts a run wherever the size of its batches changes."""
    ends = [*(np.flatnonzero(sizes[1:] != sizes[:-1]) + 1).tolist(), len(sizes)]
    return list(map(slice, [0, *ends], ends))


def _fronts(cells: Array, shape: tuple[int, ...]) -> Array:
    return cells[:, : math.prod(shape)].reshape(len(cells), *shape)


def _front(cell: Array, shape: tuple[int, ...]) -> Array:
    return cell[: math.prod(shape)].reshape(shape)


@dataclass(eq=False)
class PlainWork(Work[PlainLayout]):
    """Some batches of a run, all with `size` rows. Arrays here start with the axis [batch]."""

    cells: slice
    """Where they are in the slot."""
    numbers: Array
    """int64: which batches of the epoch they are."""
    firsts: Array
    """int64: where each starts in the epoch's order."""
    size: int

    @cached_property
    def rows(self) -> Array:
        """int32 [batch, row]: the rows that they serve."""
        layout, firsts = self.layout, self.firsts
        if not self.run.shuffle:
            return np.asarray(firsts[:, None] + np.arange(self.size), np.int32)
        return permuted(self.key("order"), np.zeros(len(firsts)), layout.n_rows, firsts, self.size)

    def key(self, purpose: str, *numbers: int) -> int:
        """The key of this epoch's random streams for one purpose."""
        return derive_key(f"plain {purpose}", self.layout.seed, self.run.epoch, *numbers)

    def read(self, field: str) -> Array:
        """A field that an earlier stage has written. The stage must name it in `reads`."""
        shape = self.layout.shape(self.fields[field], self.size)
        return _fronts(self.out.arrays[field][self.cells], shape)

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


PlainStage = Stage
