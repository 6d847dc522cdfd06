"""Lists of numbers, which samples each shard serves at each step, and how wide the step is."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raykg.checks import frozen
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.hosts import Run


class Ragged(NamedTuple):
    """List i is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array
    """int64 [list + 1], from 0."""

    @classmethod
    def of_lengths(cls, values: Array, lengths: Array) -> Ragged:
        """Cuts `values` into consecutive lists of these lengths."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(frozen(values), frozen(offsets))

    @classmethod
    def from_arrow(cls, name: str, lists: Any) -> Ragged:
        """From an Arrow array, or chunked array, of lists. `name` is for errors."""
        import pyarrow.compute as pc  # not at the top: actors can do without it

        lengths = without_nulls(name, pc.list_value_length(lists))
        values = pc.list_flatten(lists)
        if values.null_count:
            sample = np.searchsorted(lengths.cumsum(), _first_null(values), side="right")
            raise ValueError(f"{name} has a null inside sample {sample}; fill or drop it")
        return cls.of_lengths(without_nulls(name, values), lengths)

    @property
    def lengths(self) -> Array:
        """int64 [list]: each list's length."""
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets together."""
        return self.values.nbytes + self.offsets.nbytes

    def part(self, lists: range) -> Ragged:
        """Some consecutive lists, on the same values."""
        offsets = self.offsets[lists.start : lists.stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], frozen(offsets - offsets[0]))


def without_nulls(name: str, numbers: Any) -> Array:
    """A copy of an Arrow array of numbers. NumPy alone would turn a null into NaN and the rest into floats."""
    if numbers.null_count:
        raise ValueError(f"{name} is null in sample {_first_null(numbers)}; fill or drop it")
    # Arrow may share its memory with an array that its owner goes on to change.
    return frozen(np.asarray(numbers).copy())


def _first_null(array: Any) -> int:
    return int(np.argmax(np.asarray(array.is_null())))


NO_SAMPLE = -1
_WINDOWS_KEPT = 4  # for the other shards of an actor, and for ranks that are a little apart


@dataclass(frozen=True)
class Widths:
    """The rule by which a step's longest sample gives its width."""

    min_length: int
    max_length: int | None
    buckets: tuple[int, ...]
    fixed: dict[int, int]
    """The groups that the rule does not apply to, and their widths."""

    def cut(self, lengths: Array) -> Array:
        """int64 [group, ...]: the lengths, none above `max_length` but in a fixed group."""
        cut = self._limited(lengths)
        for group in self.fixed:
            cut[group] = lengths[group]
        return cut

    def of(self, longest: Array) -> Array:
        """int64 [..., group]: the width of a step, for each length in `longest`."""
        widths = np.maximum(self._limited(longest), self.min_length)
        if self.buckets:  # Only a fixed group can be longer than the largest.
            widths = self._limited(np.take(self.buckets, np.searchsorted(self.buckets, widths), mode="clip"))
        for group, width in self.fixed.items():
            widths[..., group] = width
        return widths

    def _limited(self, lengths: Array) -> Array:
        lengths = lengths.astype(np.int64)
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)


class Steps(NamedTuple):
    """The samples of some steps, and each step's longest, by group of fields."""

    rows: Array
    """int32 [step, shard, sample]: each sample's number within its shard, or NO_SAMPLE."""
    longest: Array
    """[step, group]"""


@dataclass(frozen=True, eq=False)
class Schedule:
    """Every shard is filled up to the same whole number of steps, and shuffled with its filler.

    `lengths`, which the methods take, is [group, sample] for all shards in turn, and ends with a 0 for NO_SAMPLE.
    """

    counts: Array
    """int64 [shard]"""
    per_step: int
    read_ahead: int
    seed: int
    _windows: dict[Any, Steps] = field(default_factory=dict, init=False, repr=False)

    @property
    def n_steps(self) -> int:
        """The steps in an epoch, which the largest shard decides."""
        return -(-int(self.counts.max()) // self.per_step)

    def steps(self, lengths: Array, shards: range, run: Run) -> Steps:
        """The samples that `shards` serve in a run. Each window that it touches is sorted whole."""
        where = lengths, shards, run.epoch, run.shuffle, not (run.shuffle or run.filler_first)
        steps = range(run.step, run.step + run.n_steps)
        if self.read_ahead == 1:  # sorting within one step would save no padding
            return self._window(*where, steps)
        parts, step = [], steps.start
        while step < steps.stop:
            window = self._window_around(step, run.shuffle)
            wanted = slice(step - window.start, steps.stop - window.start)
            parts.append([array[wanted] for array in self._window(*where, window)])
            step = window.stop
        return Steps(*map(np.concatenate, zip(*parts)))

    def lengths_of(self, lengths: Array, shards: range, rows: Array) -> Array:
        """[group, ..., shard, sample] for `rows` of [..., shard, sample]."""
        firsts = (self.counts.cumsum() - self.counts)[shards.start : shards.stop, None]
        return np.asarray(lengths.take(np.where(rows == NO_SAMPLE, NO_SAMPLE, rows + firsts), axis=1))

    def _window_around(self, step: int, shuffle: bool) -> range:
        """A short last window would be mostly padding, so in a shuffled epoch it joins the one before."""
        size = self.read_ahead
        shortest = (size + 1) // 2 if shuffle else 1
        last = max(self.n_steps - shortest, 0) // size * size
        first = min(step - step % size, last)
        return range(first, self.n_steps if first == last else first + size)

    def _window(self, lengths: Array, *where: Any) -> Steps:
        steps = self._windows.get(where) or self._arrange(lengths, *where)
        self._windows[where] = steps
        for old in list(self._windows)[:-_WINDOWS_KEPT]:
            self._windows.pop(old, None)
        return steps

    def _arrange(
        self, table: Array, shards: range, epoch: int, shuffle: bool, filler_last: bool, steps: range
    ) -> Steps:
        first, count = steps.start * self.per_step, len(steps) * self.per_step
        if shuffle:
            key = derive_key("samples", self.seed, epoch)
            rows = permuted(key, np.array(shards), self.n_steps * self.per_step, first, count)
        else:
            rows = np.tile(np.arange(first, first + count, dtype=np.int32), (len(shards), 1))
        rows[rows >= self.counts[shards.start : shards.stop, None]] = NO_SAMPLE
        if self.read_ahead > 1:
            # One key for all shards, so that their long steps fall together.
            turns = derive_key("window", self.seed, epoch) if shuffle else None
            total = self.lengths_of(table, shards, rows).sum(axis=0)
            if filler_last:
                total[rows == NO_SAMPLE] = total.max() + 1
            rows = np.take_along_axis(rows, window_order(total, self.per_step, turns, steps.start), axis=1)
        rows = rows.reshape(len(shards), len(steps), self.per_step).swapaxes(0, 1)
        return Steps(rows, self.lengths_of(table, shards, rows).max(axis=(2, 3)).T)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_windows": {}}


def window_order(lengths: Array, size: int, key: int | None, window: int) -> Array:
    """The places of one batch's samples after another's, along the last axis. Earlier axes are sorted side by side.

    A `key` shuffles the batches, so that lengths do not climb through the window. A short batch stays last.
    """
    is_count = lengths.dtype.kind in "iu" and lengths.min(initial=0) >= 0
    order = np.argsort(narrowed(lengths) if is_count else lengths, kind="stable")
    if key is not None:
        n_whole, before = order.shape[-1] // size, order.shape[:-1]
        batches = order[..., : n_whole * size].reshape(*before, n_whole, min(size, order.shape[-1]))
        turns = permuted(key, np.array([window]), n_whole, 0, n_whole)[0]
        order[..., : n_whole * size] = batches.take(turns, axis=-2).reshape(*before, n_whole * size)
    return order


def narrowed(lengths: Array) -> Array:
    """Lengths in the smallest type that holds them. NumPy sorts up to 16 bits by radix, in linear time."""
    return lengths.astype(np.min_scalar_type(int(lengths.max(initial=0))), copy=False)
