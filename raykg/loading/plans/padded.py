"""The plan for padded batches.

A slot has room for steps of the greatest width. The steps of a run lie back to back at their real widths, which the
workers also write down, so each is contiguous, and memory that no step reaches need not be touched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raykg.batches.padded.padding import Frame, Sheet, write_mask
from raykg.batches.padded.schedule import NO_SAMPLE, Schedule, Widths
from raykg.batches.padded.source import Column, Writer
from raykg.kernels.kernel import Array
from raykg.kernels.streams import derive_key
from raykg.loading.plans.job import TALLY
from raykg_actors.plans import Run
from raykg_actors.slots import Field, Output, Stripes

LENGTHS = "_lengths"  # the shared table that `Schedule` reads
SAMPLE_MASK = "sample_mask"
_WIDTHS = "_widths"  # a field that no trainer sees: int64 [1, shard, group]
ADDED_FIELDS = (SAMPLE_MASK, _WIDTHS, TALLY)  # to those of the source


@dataclass(frozen=True, eq=False)
class PaddedPlan:
    columns: Mapping[str, Column]
    """The fields to write."""
    make_writer: Callable[[Any, Mapping[str, Array], Any], Writer]
    schedule: Schedule
    widths: Widths
    widest: tuple[int, ...]
    """By group."""
    is_static: bool
    """Whether every step has the greatest widths."""
    shard_bs: int
    batches_per_step: int

    local_sampling: ClassVar[bool] = False
    sharding_digest: ClassVar[None] = None
    kind: ClassVar[str] = "padded"
    counters: ClassVar[tuple[str, ...]] = ("samples", "bytes", "truncated_samples", "cells", "padding_cells")

    @property
    def n_steps(self) -> int:
        return self.schedule.n_steps

    @property
    def n_shard(self) -> int:
        return len(self.schedule.counts)

    def worker(self, shard: int, partition: Any, tables: Mapping[str, Array], extra: Any) -> PaddedWorker:
        return PaddedWorker(self, shard, tables[LENGTHS], self.make_writer(partition, tables, extra))

    def writers(self, shards: range) -> range:
        return shards

    def fields(self, shards: range) -> dict[str, Field]:
        n_own, n_rows = len(shards), self.schedule.per_step * len(shards)
        scalar = self.batches_per_step, n_own, self.shard_bs
        fields = {
            name: Field(scalar if group is None else (n_rows * self.widest[group],), dtype)
            for name, (dtype, group, _) in self.columns.items()
        }
        hidden = {_WIDTHS: len(self.widest), TALLY: len(self.counters)}
        return {**fields, **{name: Field((1, n_own, size), "int64") for name, size in hidden.items()}}

    def split(self, arrays: dict[str, Array], n_steps: int) -> dict[str, Iterable[Array]]:
        widths = arrays[_WIDTHS]
        rows = self.batches_per_step, widths.shape[1], self.shard_bs
        return {
            name: arrays[name].reshape(n_steps, *rows)
            if group is None
            else _steps(arrays[name], rows, widths[:, 0, group])
            for name, (_, group, _) in self.columns.items()
        }

    def report(self, counted: dict[str, int]) -> dict[str, Any]:
        return {**counted, "padding_share": counted["padding_cells"] / max(counted["cells"], 1)}


def _steps(cells: Array, rows: tuple[int, int, int], widths: Array) -> Iterator[Array]:
    start, n_rows = 0, rows[0] * rows[1] * rows[2]
    for width in widths.tolist():
        yield cells[start : start + n_rows * width].reshape(*rows, width)
        start += n_rows * width


class PaddedWorker:
    def __init__(self, plan: PaddedPlan, shard: int, lengths: Array, writer: Writer) -> None:
        self._plan, self._shard, self._lengths, self._writer = plan, shard, lengths, writer

    def fill(self, out: Output, run: Run, shards: range) -> None:
        plan, own = self._plan, self._shard - shards.start
        rows, whole, widths = self._choose(run)
        lengths = plan.widths.cut(whole)
        frames = [self._frame(widths[:, group], lengths[group], own, len(shards)) for group in range(len(lengths))]
        arrays = {}
        for name, (_, group, is_mask) in plan.columns.items():
            if group is None:
                arrays[name] = out.claim(name, (slice(None), own))
                continue
            frame = frames[group]
            arrays[name] = out.claim_stripes(name, Stripes(frame.starts, frame.starts + frame.widths * plan.shard_bs))
            if is_mask:
                write_mask(arrays[name], *frame)
        if SAMPLE_MASK in arrays:
            arrays[SAMPLE_MASK][...] = rows != NO_SAMPLE
        self._writer.write(Sheet(rows, frames, arrays, derive_key("sample draws", plan.schedule.seed, run.epoch)))
        out.put(_WIDTHS, (slice(None), own), widths)
        out.put(TALLY, (slice(None), own), self._tally(rows, whole, lengths, widths))

    def _choose(self, run: Run) -> tuple[Array, Array, Array]:
        """This shard's rows [batch, sample], their uncut lengths [group, batch, sample], and widths [step, group]."""
        plan, alone = self._plan, range(self._shard, self._shard + 1)
        # The width is the longest on any shard, so this one repeats the others' choices.
        asked = alone if plan.is_static else range(plan.n_shard)
        steps = plan.schedule.steps(
            self._lengths, asked, run.epoch, run.shuffle, range(run.step, run.step + run.n_steps)
        )
        rows = np.ascontiguousarray(steps.rows[:, asked.index(self._shard)]).reshape(-1, 1, plan.shard_bs)
        whole = plan.schedule.lengths_of(self._lengths, alone, rows)[:, :, 0]
        widths = (
            np.tile(np.array(plan.widest, np.int64), (run.n_steps, 1))
            if plan.is_static
            else plan.widths.of(steps.longest)
        )
        return rows.reshape(-1, plan.shard_bs), whole, widths

    def _frame(self, widths: Array, lengths: Array, own: int, n_own: int) -> Frame:
        widths = np.repeat(widths, self._plan.batches_per_step)
        return Frame(((widths.cumsum() - widths) * n_own + widths * own) * self._plan.shard_bs, widths, lengths)

    def _tally(self, rows: Array, whole: Array, lengths: Array, widths: Array) -> Array:
        """[step, counter]"""
        per_step = self._plan.schedule.per_step

        def by_step(values: Array) -> Any:
            return values.reshape(-1, per_step).sum(axis=1)

        n_bytes, cells, filled = np.zeros((3, len(widths)), np.int64)
        is_cut = np.zeros(rows.shape, bool)
        for dtype, group, _ in self._plan.columns.values():
            n_bytes += np.dtype(dtype).itemsize * per_step * (1 if group is None else widths[:, group])
        for group in {column.group for column in self._plan.columns.values()}:
            if group is not None:
                cells += per_step * widths[:, group]
                filled += by_step(lengths[group])
                is_cut |= whole[group] > lengths[group]
        return np.stack([by_step(rows != NO_SAMPLE), n_bytes, by_step(is_cut), cells, cells - filled], axis=1)
