"""The stages that choose each step's samples and widths, and say which rows only fill up a short shard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from raykg.batches.layout import TALLY
from raykg.batches.padded.layout import WIDTHS, PaddedLayout, PaddedStage, PaddedWork, Placement
from raykg.batches.padded.schedule import NO_SAMPLE, Schedule, Widths
from raykg.batches.stage import Field
from raykg.kernels.kernel import Array
from raykg.kernels.streams import derive_key

SAMPLE_MASK = "sample_mask"


@dataclass(frozen=True, eq=False)
class ChooseSamples(PaddedStage):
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


class SampleMask(PaddedStage):
    """`sample_mask`: false for the rows that only fill up a short shard."""

    def fields(self, layout: PaddedLayout) -> dict[str, Field]:
        return {SAMPLE_MASK: layout.per_sample(SAMPLE_MASK, "bool")}

    def fill(self, work: PaddedWork) -> None:
        work.claim(SAMPLE_MASK)[...] = work.rows != NO_SAMPLE
