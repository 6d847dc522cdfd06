"""The layout of plain batches, and what its stages are given to work with.

Batch j takes the rows from `j * batch_size` on, in the epoch's order. A *position* is the first batch of a round, in
which each rank gets one batch. In a slot, each batch has a cell for each field, and fills the front of it.

Only the last round depends on the number of ranks. Either its batches stay whole, and the ranks that it leaves out get
the epoch's first batches again; or its rows are dealt evenly, and a rank that it leaves out gets the first row again.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raykg.batches.plan import steps_at_a_time
from raykg.batches.stage import AtMost, Field, FilledRun, Layout, Length, Stage, Work
from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.hosts import Rank, Run
from raykg_actors.ring import ArraySpec, Stripes

_NEGATIVE_FIELDS = ("negative", "shared_negative", "group_negative")
# A hidden field: the rows that each batch serves, if a stage chooses them.
ROWS = "_rows"
_FEWEST_BYTES = 4 << 20  # of batches that an actor makes at once, since the stages take 0.1 ms of Python each time


class Batches(NamedTuple):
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
    n_entity: int = 0
    fields: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    """What the stages so far have declared."""
    axes: Mapping[str, Length] = dataclasses.field(default_factory=dict)
    """The axes that they have named. "row" is always there."""
    most_rows: int = dataclasses.field(init=False)
    """The rows in the largest batch."""

    kind: ClassVar[str] = "plain"
    counters: ClassVar[tuple[str, ...]] = ("triples", "bytes")

    def __post_init__(self) -> None:
        n_steps, largest = -(-self.n_rows // self.batch_size), min(self.batch_size, self.n_rows)
        vars(self).update(n_shard=1, batches_per_step=1, n_steps=n_steps, most_rows=largest)

    @property
    def entity_fields(self) -> dict[str, Field]:
        """Those of `fields` that hold the rows' entities and their negatives."""
        # Negatives name their last axis after themselves, which an extra column of the same name does not.
        drawn = [name for name in _NEGATIVE_FIELDS if name in self.fields and name in self.fields[name].shape]
        return {name: self.fields[name] for name in ("head", "tail", *drawn) if name in self.fields}

    @property
    def most_entities(self) -> int:
        """How many ids those fields have in the largest batch."""
        return sum(math.prod(self.shape(field)) for field in self.entity_fields.values())

    def key(self, purpose: str, epoch: int, *numbers: int) -> int:
        """The key of an epoch's random streams for one purpose."""
        return derive_key(f"plain {purpose}", self.seed, epoch, *numbers)

    def followed_by(self, stage: Stage) -> PlainLayout:
        """The layout once `stage` has declared its axes and fields."""
        axes, fields = stage.axes(self), stage.fields(self)
        for name in fields.keys() & self.fields.keys():
            raise ValueError(f"these batches would have two fields named {name!r}; rename the column or your field")
        return dataclasses.replace(self, fields={**self.fields, **fields}, axes={**self.axes, **axes})

    def shape(self, field: Field, size: int | None = None) -> tuple[int, ...]:
        """The field's shape in a batch of `size` rows, or in the largest. A varying axis has its greatest length."""
        size = self.most_rows if size is None else size
        if (field.shape, size) not in self._shapes:
            lengths = (size if axis == "row" else self.axes.get(axis, axis) for axis in field.shape)
            shape = (n.largest if isinstance(n, AtMost) else n(size) if callable(n) else n for n in lengths)
            self._shapes[field.shape, size] = tuple(shape)
        return self._shapes[field.shape, size]

    @cached_property
    def _shapes(self) -> dict[tuple[tuple[Any, ...], int], tuple[int, ...]]:
        return {}

    def varying_axes(self, field: Field) -> set[str]:
        """Those of the field's axes that are an `AtMost`."""
        return self._varying.intersection(field.shape)

    @cached_property
    def _varying(self) -> set[str]:
        return {name for name, length in self.axes.items() if isinstance(length, AtMost)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def own_fields(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        axes = sorted(axis for field in fields.values() for axis in self.varying_axes(field))
        return {_length_field(axis): Field((), "int64", is_hidden=True) for axis in axes}

    def views(self, field: Field, cells: Array, size: int, arrays: Mapping[str, Array], batches: slice) -> Any:
        """A field of some `batches` of a slot, as [batch, ...]; or, if it has a varying axis, as a list of arrays."""
        shape, varying, cells = self.shape(field, size), self.varying_axes(field), cells[batches]
        if not varying:
            return cells[:, : math.prod(shape)].reshape(len(cells), *shape)
        lengths = [
            arrays[_length_field(axis)][batches, 0].tolist() if axis in varying else itertools.repeat(length)
            for axis, length in zip(field.shape, shape)
        ]
        return list(map(_front, cells, zip(*lengths)))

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
        return {name: ArraySpec((1, math.prod(self.shape(field))), field.dtype) for name, field in fields.items()}

    def divide(self, work: Work[Any]) -> Iterator[PlainWork]:
        numbers, firsts, sizes = self.batches(work.run, work.rank)
        step_bytes = sum(array.nbytes for array in work.out.arrays.values()) // len(numbers)
        at_once = max(steps_at_a_time(step_bytes), _FEWEST_BYTES // max(step_bytes, 1))
        for alike in _equal_stretches(sizes):
            size = int(sizes[alike.start])
            count = at_once if size == self.most_rows else 1  # short batches have gaps between them
            for first in range(alike.start, alike.stop, count):
                cells = slice(first, min(first + count, alike.stop))
                yield PlainWork(**vars(work), cells=cells, numbers=numbers[cells], firsts=firsts[cells], size=size)

    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        sizes = self.batches(run, rank).sizes
        stretches, n_bytes = _equal_stretches(sizes), np.zeros(run.n_steps, np.int64)
        views: dict[str, Iterable[Array]] = {}
        for name, field in fields.items():
            parts = [self.views(field, arrays[name], int(sizes[alike.start]), arrays, alike) for alike in stretches]
            for alike, part in zip(stretches, parts):
                n_bytes[alike] += [each.nbytes for each in part] if isinstance(part, list) else part[0].nbytes
            views[name] = itertools.chain(*parts) if field.shape else map(_front, arrays[name], itertools.repeat(()))
        return FilledRun(views, np.stack([sizes, n_bytes], axis=1))

    def batches(self, run: Run, rank: Rank) -> Batches:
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
        return Batches(numbers, firsts, sizes)


def _equal_stretches(sizes: Array) -> list[slice]:
    """Cuts a run wherever the size of its batches changes."""
    ends = [*((sizes[1:] != sizes[:-1]).nonzero()[0] + 1).tolist(), len(sizes)]
    return list(map(slice, [0, *ends], ends))


def _length_field(axis: str) -> str:
    """The hidden field that has each batch's length along a varying axis."""
    return f"_length of {axis}"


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
    lengths: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)
    """By varying axis and batch, those that have been set."""

    @cached_property
    def rows(self) -> Array:
        """int32 [batch, row]: the rows that they serve."""
        layout, firsts = self.layout, self.firsts
        if ROWS in layout.fields:
            return np.asarray(self._views(ROWS))
        if not self.run.shuffle:
            return np.asarray(firsts[:, None] + np.arange(self.size), np.int32)
        return permuted(self.key("order"), np.zeros(len(firsts)), layout.n_rows, firsts, self.size)

    def key(self, purpose: str, *numbers: int) -> int:
        """The key of this epoch's random streams for one purpose."""
        return self.layout.key(purpose, self.run.epoch, *numbers)

    def generators(self, purpose: str, *numbers: int) -> list[np.random.Generator]:
        """For each batch, a NumPy generator that depends only on the seed, the epoch, the batch and the arguments."""
        return [np.random.default_rng(self.key(purpose, *numbers, batch) % 2**64) for batch in self.numbers.tolist()]

    def read(self, field: str) -> Any:
        """A field that an earlier stage has written, [batch, ...]. With a varying axis, it is a list of arrays.

        The stage must name it in `reads`.
        """
        return self._views(field)

    def claim(self, field: str) -> Array:
        """The array, [batch, ...], of a field without a varying axis. The caller must write all of it."""
        self.out.claim(field, self.cells)
        view: Array = self._views(field)
        return view

    def claim_one(self, field: str, batch: int, shape: tuple[int, ...]) -> Array:
        """One batch's array of a field, whose `shape` sets the lengths of its varying axes."""
        declared, cell = self.fields[field], self.cells.start + batch
        for axis in self.layout.varying_axes(declared):
            self.lengths[axis, batch] = shape[declared.shape.index(axis)]
            self.out.put(_length_field(axis), slice(cell, cell + 1), self.lengths[axis, batch])
        start = np.array([cell * self.out.arrays[field].shape[1]])
        self.out.claim_stripes(field, Stripes(start, start + math.prod(shape)))
        return _front(self.out.arrays[field][cell], shape)

    def put(self, field: str, values: Any) -> None:
        """Writes a field, if it is wanted. `values` are as `read` gives them."""
        if field in self and self.layout.varying_axes(self.fields[field]):
            for batch, each in enumerate(values):
                self.claim_one(field, batch, each.shape)[...] = each
        elif field in self:
            self.claim(field)[...] = values

    def entities(self) -> Array:
        """int32 [batch, id]: a copy of the layout's `entity_fields`, each flattened, one after another."""
        parts = [self.read(name).reshape(len(self.numbers), -1) for name in self.layout.entity_fields]
        return np.concatenate(parts, axis=1, dtype=np.int32)

    def put_entity_indices(self, indices: Array) -> None:
        """Writes `head_index`, `tail_index` and so on, from an array with the axes of `entities()`."""
        for name in self.layout.entity_fields:
            shape = self.read(name).shape
            own, indices = np.split(indices, [math.prod(shape[1:])], axis=1)
            self.put(f"{name}_index", own.reshape(shape))

    def _views(self, field: str) -> Any:
        arrays = self.out.arrays
        return self.layout.views(self.fields[field], arrays[field], self.size, arrays, self.cells)
