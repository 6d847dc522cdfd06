"""The sampler of padded batches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from raykg import checks
from raykg.batches.plan import Plan
from raykg.batches.stage import TALLY
from raykg.padded.layout import SAMPLE_MASK, WIDTHS, ChooseSamples, PaddedLayout, SampleMask, SampleSource
from raykg.padded.schedule import Schedule, Widths


class PaddedBatchSampler(checks.FixedSettings):
    """Visits each sample of a source once an epoch, padded to the step's longest over all shards.

    Give it to a `Loader`. A scalar field is [batch, shard, shard_bs], and one of lists [batch, shard, shard_bs, width].
    `sample_mask` is false for the rows that only fill up a short shard.

    Args:
        source: `AnswerLists`, `TripleText` or `TableSamples`.
        shard_bs: Samples that each shard gives to one batch.
        batches_per_step: Batches in one step, along the first axis of every field.
        seed: For the order, and for the source's own draws.
        read_ahead: Steps whose samples are sorted by length together. More means less padding, and less mixing.
        min_length: Pad to at least this width. If it equals `max_length`, shapes never change.
        max_length: Cut longer samples. `Loader.stats()` counts them. A table's fixed-size vectors stay as they are.
        buckets: Widths to round up to, so that a compiler meets only a few shapes.

    Raises:
        ValueError: If the source is empty, the largest bucket is too small, or the source refuses to be cut.
    """

    _fixed = ("source", "shard_bs", "batches_per_step", "seed", "read_ahead", "min_length", "max_length", "buckets")

    def __init__(
        self,
        source: SampleSource,
        shard_bs: int,
        batches_per_step: int,
        seed: int,
        read_ahead: int = 1,
        min_length: int | None = None,
        max_length: int | None = None,
        buckets: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(source, SampleSource):
            raise TypeError(f"source must be AnswerLists, TripleText or TableSamples, not {type(source).__name__}")
        if taken := source.dtypes.keys() & {SAMPLE_MASK, WIDTHS, TALLY}:
            raise ValueError(f"source has a field named {min(taken)!r}, which is taken; rename that column")
        self.source = source
        self.shard_bs = checks.integer("shard_bs", shard_bs, 1)
        self.batches_per_step = checks.integer("batches_per_step", batches_per_step, 1)
        self.seed = checks.integer("seed", seed)
        self.read_ahead = checks.integer("read_ahead", read_ahead, 1)
        limits = checks.length_limits(min_length, max_length)
        self._widths = Widths(*limits, _checked_buckets(buckets), dict(source.fixed_widths))
        self.min_length, self.max_length, self.buckets = min_length, max_length, self._widths.buckets or None

        by_shard, per_step = source.lengths, self.shard_bs * self.batches_per_step
        counts = np.array([lengths.shape[1] for lengths in by_shard], np.int64)
        if not counts.any():
            raise ValueError("source has no samples")
        checks.integer("a shard's samples plus one step's", int(counts.max()) + per_step, 1, checks.MAX_ID)
        self._schedule = Schedule(counts, per_step, self.read_ahead, self.seed)
        self._lengths = checks.frozen(np.hstack([*by_shard, np.zeros((len(by_shard[0]), 1), np.uint8)]))
        self._padded_groups = [group for group in range(len(self._lengths)) if group not in source.fixed_widths]
        self._check_lengths(int(self._lengths.max(axis=1)[self._padded_groups].max(initial=0)))

    def _name_longest(self) -> str:
        """For errors only, since it reads that sample's shard."""
        group = max(self._padded_groups, key=lambda group: int(self._lengths[group].max()))
        place = self._lengths[group].argmax()
        counts = self._schedule.counts
        shard = int(np.searchsorted(counts.cumsum(), place, side="right"))
        field = next(name for name, its_group in self.source.groups.items() if its_group == group)
        sample = self.source.describe(shard, int(place - counts[:shard].sum()))
        return f"{sample}, whose {field!r} has length {self._lengths[group, place]:,}"

    def _check_lengths(self, longest: int) -> None:
        min_length, max_length, buckets = self._widths.min_length, self._widths.max_length, self._widths.buckets
        if max_length is not None and longest > max_length:
            self.source.check_cut(max_length, self._name_longest)
        if buckets and min_length > buckets[-1]:
            raise ValueError(f"min_length must be at most the largest of buckets, {buckets[-1]}, not {min_length}")
        if buckets and (longest if max_length is None else min(longest, max_length)) > buckets[-1]:
            raise ValueError(
                f"the largest of buckets, {buckets[-1]}, is too small for {self._name_longest()}; "
                f"add a larger one, or cut with max_length={buckets[-1]}"
            )

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        return self._schedule.n_steps

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be iterated; write `for batch in raykg.Loader(sampler)`, with "
            "num_actors=0 to do without Ray"
        )

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._fixed if name != "source"}
        settings = ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
        data = f"{int(self._schedule.counts.sum()):,} samples of {type(self.source).__name__}"
        return f"<{type(self).__name__} of {data} on {len(self._schedule.counts)} shards: {settings}>"

    def batch_plan(self, layout: str, fields: tuple[str, ...] | None) -> Plan:
        """Returns what a loader needs to make these `fields`, or all of them."""
        if type(self).__len__ is not PaddedBatchSampler.__len__ or hasattr(self, "__getitem__"):
            raise TypeError(
                f"actors make padded batches without calling {type(self).__name__}'s __len__ or __getitem__. "
                "Change the source instead, or the batches after the loader has served them"
            )
        source, lengths = self.source, self._lengths[:, :-1]
        narrowest, widest = self._widths.of(lengths.min(axis=1)), self._widths.of(lengths.max(axis=1))
        groups = [group for name, group in source.groups.items() if fields is None or name in fields]
        is_static = bool((narrowest == widest)[groups].all())
        if layout == "ipu" and not is_static:
            raise ValueError(
                f'layout="ipu" needs the same shapes at every step, but widths run from {narrowest.min()} to '
                f"{widest.max()}; give the sampler equal min_length and max_length"
            )
        shape = source.by_shard.n_shard, self._schedule.n_steps, self.batches_per_step, self.shard_bs
        return Plan(
            PaddedLayout(*shape, source.groups, tuple(widest.tolist())),
            [ChooseSamples(self._schedule, self._lengths, self._widths, is_static), source, SampleMask()],
            source.by_shard,
            source.by_shard.n_entity,
            self._settings,
            self._shrinking_advice,
            fields,
        )

    def _shrinking_advice(self) -> str:
        if not self._padded_groups:
            return "Lower batches_per_step or shard_bs"
        return f"The longest sample is {self._name_longest()}. Lower max_length, batches_per_step or shard_bs"

    def _settings(self) -> dict[str, Any]:
        return {
            "sampler": "padded",
            **{name: getattr(self, name) for name in ("shard_bs", "batches_per_step", "seed", "read_ahead")},
            "min_length": self._widths.min_length,
            "max_length": self._widths.max_length,
            "buckets": list(self._widths.buckets),
        }


def _checked_buckets(buckets: Iterable[int] | None) -> tuple[int, ...]:
    if buckets is None:
        return ()
    if not isinstance(buckets, Iterable):
        raise TypeError(f"buckets must be a list of widths, such as [32, 64, 128], not {buckets!r}")
    widths = sorted(
        {checks.integer("each of buckets", width, 1, checks.MAX_ID) for width in np.asarray(list(buckets)).tolist()}
    )
    if not widths:
        raise ValueError("buckets must hold at least one width, or be None")
    return tuple(widths)
