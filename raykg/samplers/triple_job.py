"""Turning a batch sampler into the plan, tables and per-shard data that actors run."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from raykg.checks import frozen
from raykg.graph.deferred import MaybeDeferred, when_loaded
from raykg.graph.partition import HEAD, LOCAL_COLUMNS, TAIL
from raykg.kernels.negatives import Draws
from raykg.loading.plans.job import Job, select_fields, sharding_tables
from raykg.loading.plans.shard_data import ShardData, side_by_side, with_stand_in
from raykg.loading.plans.triples import TriplePlan

if TYPE_CHECKING:
    from raykg.samplers.batch import ShardedBatchSampler


def triple_job(sampler: ShardedBatchSampler, layout: str, fields: tuple[str, ...] | None) -> Job:
    triples, built_in, user_code = sampler.partitioned_triple_set, sampler._built_in_negatives, sampler._user_code
    draws = built_in._draws if built_in else user_code.draws if user_code else None
    is_global, filtered = layout == "global", sampler._known is not None
    plan = TriplePlan(
        names=select_fields(_field_names(sampler, draws, is_global), fields),
        is_global=is_global,
        mode=triples.partition_mode,
        grid=sampler._grid,
        picker=sampler._picker,
        copies=2 if sampler.duplicate_batch else 1,
        batches_per_step=sampler.batches_per_step,
        n_steps=sampler._n_steps,
        shard_bs=sampler.shard_bs,
        shard_counts=triples.sharding.shard_counts,
        sharding_digest=triples.sharding.fingerprint,
        draws=draws,
        local_sampling=bool(sampler.negative_sampler.local_sampling),
        mask_on_gather=getattr(built_in, "mask_on_gather", False) and not is_global,
        filtered=filtered,
    )
    tables = dict(built_in._tables) if built_in else {}
    if is_global or filtered:
        tables.update(sharding_tables(triples.sharding))
    if is_global and not triples.sharding.shard_counts.all():
        # A shard without entities has only padding ids, but even a masked id must be safe to look up.
        tables["entities"] = frozen(np.minimum(tables["entities"], triples.sharding.n_entity - 1))
    return Job(plan, tables, partial(_shard_data, sampler, plan), user_code)


def _field_names(sampler: ShardedBatchSampler, draws: Draws | None, is_global: bool) -> list[str]:
    present = {
        **{name: name != sampler.partitioned_triple_set.dummy for name in ("head", "relation", "tail")},
        **dict.fromkeys(sampler._mask_names(), True),
        "triple_idx": sampler.return_triple_idx,
        "triple_weight": sampler.hrt_freq_weighting,
        "corrupt_head": is_global,
        "negative": draws is not None,
        "negative_mask": draws is not None and (draws.masked or sampler._known is not None),
        "negative_sort_idx": getattr(sampler._built_in_negatives, "return_sort_idx", False),
    }
    return [name for name, is_present in present.items() if is_present]


def _shard_data(sampler: ShardedBatchSampler, plan: TriplePlan, shard: int) -> MaybeDeferred[ShardData]:
    """What is in a store stays there, for the worker to read."""
    triples, negatives = sampler.partitioned_triple_set, sampler._built_in_negatives
    known = sampler._known if "negative_mask" in plan.names else None
    kept_sides = {plan.row_side, *(HEAD + TAIL - side for side in plan.grid.sides if known)}
    about, guests, weights = {}, None, None
    for kept in kept_sides:
        if negatives and negatives._about:
            sides = [triples._values_around(negatives._about[side], shard, kept) for side in plan.grid.sides]
            about[kept] = when_loaded(side_by_side, sides, negatives._about_stand_in)
        if kept not in LOCAL_COLUMNS[plan.mode]:
            guests = triples._guests(shard, kept)
    if "triple_weight" in plan.names:
        weights = when_loaded(with_stand_in, triples._values_around(sampler._weights, shard, plan.row_side), 0)
    return when_loaded(ShardData, weights, about, known.around(shard) if known else [], guests)
