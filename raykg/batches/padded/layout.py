"""The layout of padded batches, and what its stages are given to work with.

A slot has room for steps of the greatest width. The steps of a run lie back to back at their real widths, which are
also written down, so each is contiguous, and memory that no step reaches need not be touched.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raykg.batches.layout import TALLY, FilledRun, ShardedLayout
from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.schedule import NO_SAMPLE
from raykg.batches.stage import Field, Stage, Work
from raykg.kernels.kernel import Array
from raykg.kernels.padding import write_lists, write_mask
from raykg_actors.plans import Rank, Run
from raykg_actors.slots import Stripes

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
            target, real = self.claim(name), self.rows != NO_SAMPLE
            target[...] = filler
            target[real] = values[self.rows[real]]

    def put_lists(self, name: str, lists: Ragged, filler: Any = 0, rows: Array | None = None) -> None:
        """The same for `lists`. `rows` says which list each sample has, if that is not the one with its number."""
        if name in self:
            # As raw bits, so that one kernel for each item size serves every type.
            cells, bits = self.claim(name), f"u{lists.values.itemsize}"
            padding = np.full(1, filler, cells.dtype).view(bits)[0]
            rows = self.rows if rows is None else rows
            write_lists(cells.view(bits), *self._placement(name), rows, lists.values.view(bits), lists.offsets, padding)

    def put_mask(self, name: str) -> None:
        """Writes a field, if it is wanted, that is true wherever its group's lists have a value."""
        if name in self:
            write_mask(self.claim(name), *self._placement(name))

    def _placement(self, name: str) -> Placement:
        return self.placements[self.layout.groups[name]]


PaddedStage = Stage[PaddedLayout, PaddedWork]
