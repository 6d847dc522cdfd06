"""The layout of padded batches, the stages that choose each step's samples, and what a source of samples must offer.

A slot has room for steps of the greatest width. The steps of a run lie back to back at their real widths, which are
also written down, so each is contiguous, and memory that no step reaches need not be touched.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raykg.batches.stage import TALLY, Field, FilledRun, ShardedLayout, Stage, Work
from raykg.kernels.kernel import Array, kernel, prefetch
from raykg.kernels.streams import derive_key
from raykg.padded.schedule import NO_SAMPLE, Ragged, Schedule, Widths
from raykg_actors.hosts import Rank, Run
from raykg_actors.ring import Stripes

# A hidden field: int64 [batch, shard, group], the width of each group's fields.
WIDTHS = "_widths"


@dataclass(frozen=True, eq=False)
class PaddedLayout(ShardedLayout):
    """Fields are [batch, shard, sample], and those of lists have one more axis, as wide as the step needs."""

    n_shard: int
    n_steps: int
    batches_per_step: int
    shard_bs: int
    groups: Mapping[str, int]
    """For each field of lists, its group. Fields that have equal lengths in every sample form one *group*."""
    widest: tuple[int, ...]
    """By group."""

    kind: ClassVar[str] = "padded"
    counters: ClassVar[tuple[str, ...]] = ("samples", "bytes", "truncated_samples", "cells", "padding_cells")

    def per_sample(self, name: str, dtype: str) -> Field:
        """A field with a list for each sample if `name` has a group, and otherwise with one value."""
        if name in self.groups:
            return Field((self.shard_bs, self.widest[self.groups[name]]), dtype)
        return Field((self.shard_bs,), dtype)

    def divide(self, work: Work[Any]) -> Iterable[PaddedWork]:
        return [PaddedWork(**vars(work))]

    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        widths = arrays[WIDTHS][:: self.batches_per_step, 0]
        rows = self.batches_per_step, len(self.shards(rank)), self.shard_bs
        views: dict[str, Iterable[Array]] = {
            name: _steps(arrays[name].reshape(-1), rows, widths[:, self.groups[name]])
            if name in self.groups
            else arrays[name].reshape(run.n_steps, *rows)
            for name in fields
        }
        return FilledRun(views, arrays[TALLY].sum(axis=1))

    def report(self, counted: dict[str, int]) -> dict[str, Any]:
        return {**counted, "padding_share": counted["padding_cells"] / max(counted["cells"], 1)}


def _steps(cells: Array, rows: tuple[int, int, int], widths: Array) -> Iterator[Array]:
    start, n_rows = 0, rows[0] * rows[1] * rows[2]
    for width in widths.tolist():
        yield cells[start : start + n_rows * width].reshape(*rows, width)
        start += n_rows * width


class Placement(NamedTuple):
    """Where a group's lists go. Sample i of batch b fills `widths[b]` cells from `starts[b] + i * widths[b]`."""

    starts: Array
    """int64 [batch]"""
    widths: Array
    """int64 [batch]"""
    lengths: Array
    """int64 [batch, sample]: after cutting, and 0 for NO_SAMPLE."""


class PaddedWork(Work[PaddedLayout]):
    """One shard's part of a run. The first stage chooses the samples, and sets the attributes below."""

    rows: Array
    """int32 [batch, sample]: each sample's number within the shard, or NO_SAMPLE."""
    placements: list[Placement]
    """By group."""
    key: int
    """For the epoch's random draws."""

    @property
    def own(self) -> int:
        """This shard's place along the shard axis of the rank's fields."""
        return self.shard - self.layout.shards(self.rank).start

    def claim(self, name: str) -> Array:
        """This shard's [batch, sample] of a field or, for lists, the flat cells in which its placement counts."""
        if name not in self.layout.groups:
            return self.out.claim(name, (slice(None), self.own))
        starts, widths, _ = self._placement(name)
        return self.out.claim_stripes(name, Stripes(starts, starts + widths * self.layout.shard_bs))

    def put(self, name: str, values: Array, filler: Any = 0) -> None:
        """Writes a field, if it is wanted, from `values`, which has one for each of the shard's samples."""
        if name in self:
            target = self.claim(name)
            target[...] = values.take(self.rows) if len(values) else filler
            target[self.rows == NO_SAMPLE] = filler

    def put_lists(self, name: str, lists: Ragged, filler: Any = 0, rows: Array | None = None) -> None:
        """The same for `lists`. `rows` says which list each sample has, if that is not the one with its number."""
        if name in self:
            # As raw bits, so that one kernel for each item size serves every type.
            cells, bits = self.claim(name), f"u{lists.values.itemsize}"
            padding = np.full(1, filler, cells.dtype).view(bits)[0]
            firsts = lists.offsets.take(self.rows if rows is None else rows)
            _write_lists(cells.view(bits), *self._placement(name), firsts, lists.values.view(bits), padding)

    def put_mask(self, name: str) -> None:
        """Writes a field, if it is wanted, that is true wherever its group's lists have a value."""
        if name in self:
            _write_mask(self.claim(name), *self._placement(name))

    def _placement(self, name: str) -> Placement:
        return self.placements[self.layout.groups[name]]


SAMPLE_MASK = "sample_mask"


@dataclass(frozen=True, eq=False)
class ChooseSamples(Stage):
    """The first stage of a padded batch. It chooses each step's samples and widths, for the other stages to use."""

    schedule: Schedule
    lengths: Array
    """Of every sample of every shard, as `Schedule` takes them."""
    widths: Widths
    is_static: bool
    """Whether every step has the greatest widths."""

    def fields(self, layout: PaddedLayout) -> dict[str, Field]:
        sizes = {WIDTHS: len(layout.widest), TALLY: len(layout.counters)}
        return {name: Field((size,), "int64", is_hidden=True) for name, size in sizes.items()}

    def fill(self, work: PaddedWork) -> None:
        layout, n_own = work.layout, len(work.layout.shards(work.rank))
        work.rows, whole, step_widths = self._choose(work)
        work.key = derive_key("sample draws", self.schedule.seed, work.run.epoch)
        lengths, widths = self.widths.cut(whole), np.repeat(step_widths, layout.batches_per_step, axis=0)
        starts = ((widths.cumsum(axis=0) - widths) * n_own + widths * work.own) * layout.shard_bs
        work.placements = list(map(Placement, starts.T.copy(), widths.T.copy(), lengths))
        work.claim(WIDTHS)[...] = widths
        work.claim(TALLY)[...] = self._tally(work, whole, lengths, step_widths)

    def _choose(self, work: PaddedWork) -> tuple[Array, Array, Array]:
        """This shard's rows [batch, sample], their uncut lengths [group, batch, sample], and widths [step, group]."""
        layout, run, alone = work.layout, work.run, range(work.shard, work.shard + 1)
        # The width is the longest on any shard, so this one repeats the others' choices.
        asked = alone if self.is_static else range(layout.n_shard)
        steps = self.schedule.steps(self.lengths, asked, run)
        rows = np.ascontiguousarray(steps.rows[:, asked.index(work.shard)]).reshape(-1, 1, layout.shard_bs)
        whole = self.schedule.lengths_of(self.lengths, alone, rows)[:, :, 0]
        if self.is_static:
            return rows[:, 0], whole, np.tile(np.array(layout.widest, np.int64), (run.n_steps, 1))
        return rows[:, 0], whole, self.widths.of(steps.longest)

    def _tally(self, work: PaddedWork, whole: Array, lengths: Array, widths: Array) -> Array:
        """[step, counter]"""
        per_step, groups = self.schedule.per_step, work.layout.groups

        def by_step(values: Array) -> Any:
            return values.reshape(-1, per_step).sum(axis=1)

        n_bytes, cells, filled = np.zeros((3, len(widths)), np.int64)
        is_cut = np.zeros(work.rows.shape, bool)
        for name, field in work.fields.items():
            if not field.is_hidden:
                n_bytes += (
                    np.dtype(field.dtype).itemsize * per_step * (widths[:, groups[name]] if name in groups else 1)
                )
        for group in {groups[name] for name in work.fields.keys() & groups}:
            cells += per_step * widths[:, group]
            filled += by_step(lengths[group])
            is_cut |= whole[group] > lengths[group]
        return np.stack([by_step(work.rows != NO_SAMPLE), n_bytes, by_step(is_cut), cells, cells - filled], axis=1)


class SampleMask(Stage):
    """`sample_mask`: false for the rows that only fill up a short shard."""

    def fields(self, layout: PaddedLayout) -> dict[str, Field]:
        return {SAMPLE_MASK: layout.per_sample(SAMPLE_MASK, "bool")}

    def fill(self, work: PaddedWork) -> None:
        work.claim(SAMPLE_MASK)[...] = work.rows != NO_SAMPLE


class SampleSource(Stage, ABC):
    """The stage that writes the samples' own fields. It can also tell, beforehand, how long each sample is.

    Attributes:
        by_shard: The data that the actors hold.
        dtypes: For each field.
        groups: For each field of lists, which of a sample's lengths it has.
        fixed_widths: For each group of vectors, their size, which no setting changes.
    """

    by_shard: Any
    dtypes: dict[str, str]
    groups: dict[str, int]
    fixed_widths: Mapping[int, int] = MappingProxyType({})

    def fields(self, layout: PaddedLayout) -> dict[str, Field]:
        return {name: layout.per_sample(name, dtype) for name, dtype in self.dtypes.items()}

    @property
    @abstractmethod
    def lengths(self) -> list[Array]:
        """For each shard, [group, sample]. They may depend on no draw, since every actor reads them for all shards."""

    @abstractmethod
    def describe(self, shard: int, row: int) -> str:
        """Names a sample for an error message."""

    def check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        """Refuses a `max_length` that is below the longest sample's length, if such a cut would do harm."""


@kernel
def _write_lists(
    cells: Array, starts: Array, widths: Array, lengths: Array, firsts: Array, values: Array, padding: Any
) -> None:
    """Copies the list from `values[firsts[b, i]]` on into the cells of its `Placement`, and pads the rest."""
    for batch in range(firsts.shape[0]):
        for first in firsts[min(batch + 1, len(firsts) - 1)]:
            prefetch(np.int64(values.ctypes.data) + values.itemsize * first)
        for i in range(firsts.shape[1]):
            at, first = starts[batch] + i * widths[batch], firsts[batch, i]
            for k in range(lengths[batch, i]):
                cells[np.uint64(at + k)] = values[np.uint64(first + k)]
            for k in range(lengths[batch, i], widths[batch]):
                cells[np.uint64(at + k)] = padding


@kernel
def _write_mask(cells: Array, starts: Array, widths: Array, lengths: Array) -> None:
    """Makes the cells true that hold a value."""
    for batch in range(lengths.shape[0]):
        for i in range(lengths.shape[1]):
            at, length = starts[batch] + i * widths[batch], np.int32(lengths[batch, i])
            for k in range(widths[batch]):
                cells[np.uint64(at + k)] = np.int32(k) < length
