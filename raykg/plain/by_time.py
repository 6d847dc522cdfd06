"""Batches whose rows all have one time."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

import numpy as np

from raykg.batches.stage import Field, Stage
from raykg.caching import cached_property
from raykg.graph.whole import time_order
from raykg.ids.times import TIME
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.plain.layout import ROWS, Batches, PlainLayout, PlainWork
from raykg.plain.rows import Rows, compute, derive
from raykg_actors.hosts import Rank, Run
from raykg_actors.shared_values import SharedValue


@dataclass(frozen=True, eq=False)
class TimeLayout(PlainLayout):
    """Cuts each time's rows into full batches and a shorter one. The ranks take whole batches, in turns.

    A batch's `first` is a place among all the rows in order of time. Shuffling permutes the batches, and the places
    within each time.
    """

    row_starts: Array = field(default_factory=lambda: np.zeros(1, np.int32))
    """int32 [time + 1]: the first place of each time."""

    def __post_init__(self) -> None:
        counts = np.diff(self.row_starts).astype(np.int64)
        n_steps, largest = int((-(-counts // self.batch_size)).sum()), min(self.batch_size, int(counts.max()))
        vars(self).update(n_shard=1, batches_per_step=1, n_steps=n_steps, most_rows=largest)

    @cached_property
    def _batch_starts(self) -> Array:
        """[time + 1]: each time's first batch, in an unshuffled epoch."""
        return np.append(0, (-(-np.diff(self.row_starts) // self.most_rows)).cumsum())

    def batches(self, run: Run, rank: Rank) -> Batches:
        numbers = chosen = (run.step + rank.number + rank.world_size * np.arange(run.n_steps)) % self.n_steps
        if run.shuffle:
            key = self.key("order of batches", run.epoch)
            chosen = permuted(key, np.zeros(len(numbers)), self.n_steps, numbers, 1)[:, 0]
        times = np.searchsorted(self._batch_starts, chosen, side="right") - 1
        firsts = self.row_starts[times] + (chosen - self._batch_starts[times]) * self.most_rows
        return Batches(numbers, firsts, np.minimum(self.row_starts[times + 1] - firsts, self.most_rows))


@dataclass(frozen=True)
class RowsByTime(Stage):
    """The first stage under a `TimeLayout`. It chooses the rows that the others serve."""

    order: SharedValue[Array]
    """int32: all the rows, in order of time."""

    def fields(self, layout: TimeLayout) -> dict[str, Field]:
        return {ROWS: Field(("row",), "int32", is_hidden=True)}

    def fill(self, work: PlainWork) -> None:
        layout = work.layout
        assert isinstance(layout, TimeLayout)
        times = np.searchsorted(layout.row_starts, work.firsts.astype(np.int32), side="right") - 1
        for rows, time, first in zip(work.claim(ROWS), times.tolist(), work.firsts.tolist()):
            start, end = layout.row_starts[time : time + 2].tolist()
            if work.run.shuffle:
                places = permuted(work.key("order"), np.array([time]), end - start, first - start, work.size)[0]
                rows[:] = self.order.get()[start:end].take(places)
            else:
                rows[:] = self.order.get()[first : first + work.size]


def batch_by_time(layout: PlainLayout, served: Rows) -> tuple[TimeLayout, RowsByTime]:
    """The layout and the first stage of a loader that would otherwise have `layout`."""
    if layout.drop_last:
        raise ValueError("with by_time, each time ends with a short batch, so drop_last would drop too much; omit it")
    times, copies = served.split.columns[TIME], 1 + served.inverse
    settings = {
        **{each.name: getattr(layout, each.name) for each in fields(layout) if each.init},
        "deals_last_round": False,
    }
    order = derive(_in_order_of_time, times, copies)
    return TimeLayout(**settings, row_starts=compute(_row_starts, times, order)), RowsByTime(order)


def _row_starts(times: Array, order: Array) -> Array:
    ascending = times.take(order, mode="wrap")
    return np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1], [True]])).astype(np.int32)


def _in_order_of_time(times: Array, copies: int) -> Array:
    return time_order(np.tile(times, copies)).astype(np.int32)
