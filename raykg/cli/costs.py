"""What serving a sampler costs: padding, and memory."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raykg.batches.plan import Plan
from raykg.bess.negatives import Filter, Negatives
from raykg.cli.graphs import Graph, ShardedDataset
from raykg.loading.feed import DEFAULT_BYTES, Feed
from raykg_actors.plans import Rank

if TYPE_CHECKING:
    from raykg.bess.batch_samplers import ShardedBatchSampler

_ACTOR_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels
_DRIVER_PROCESS_BYTES = 350 << 20  # the same, and torch
_FILTER_BYTES_PER_TRIPLE = 16
_PARTITIONED_BYTES_PER_TRIPLE = 20  # the ids, and the row in the input


def balance(sampler: ShardedBatchSampler) -> dict[str, Any]:
    """The partitions' sizes, and the padding that follows since each fills as many places as the largest needs."""
    counts = sampler.triple_counts
    n_steps = -(-int(counts.max()) // sampler.partition_sample_size)
    n_slots = n_steps * sampler.partition_sample_size * counts.size
    return {
        "counts": counts.tolist(),
        "smallest": int(counts.min()),
        "largest": int(counts.max()),
        "steps": n_steps,
        "padding": 1 - int(counts.sum()) / n_slots,
        "padding_from_imbalance": 1 - float(counts.mean() / counts.max()),
    }


def memory(graph: Graph, sampler: ShardedBatchSampler, buffer_size: int, buffer_bytes: int | None) -> dict[str, int]:
    """Estimates in bytes, for one actor a shard once it is serving. "total" is for a run on one machine.

    If a "step" does not fit in `buffer_bytes`, they are for the smallest ring that holds one.
    """
    plan = sampler.batch_plan("bess", None)
    feed = Feed.of(plan, Rank(), buffer_size=buffer_size, buffer_bytes=sys.maxsize)
    feed = replace(feed, buffer_bytes=buffer_bytes if fits_in_ring(feed.step_bytes, buffer_bytes) else feed.step_bytes)
    slot, n_slots = feed.lay_out_ring(sampler.n_shard)
    data = _shard_bytes(sampler, plan)
    driver = _DRIVER_PROCESS_BYTES
    if isinstance(graph, ShardedDataset):
        labels = [each.to_arrow().nbytes for each in (graph.dataset.entity_dict, graph.dataset.relation_dict) if each]
        driver += 12 * (sum(graph.splits.values()) + graph.n_entity) + sum(labels)
        driver += _PARTITIONED_BYTES_PER_TRIPLE * len(sampler.partitioned_triple_set)
    shared = {"driver": driver, "ring": slot.nbytes * n_slots, "tables": _table_bytes(plan)}
    total = sum(shared.values()) + int(data.sum()) + _ACTOR_PROCESS_BYTES * sampler.n_shard
    return {"largest_actor": _ACTOR_PROCESS_BYTES + int(data.max()), **shared, "step": feed.step_bytes, "total": total}


def fits_in_ring(step_bytes: int, buffer_bytes: int | None) -> bool:
    """Whether a loader accepts a step of this size."""
    return step_bytes <= (buffer_bytes or DEFAULT_BYTES)


def _table_bytes(plan: Plan) -> int:
    """What the negative sampler and the filter look up by entity, which all the actors on a node share."""
    parts = [part for stage in plan.stages if isinstance(stage, Negatives) for part in vars(stage.draws).values()]
    parts += [table for stage in plan.stages if isinstance(stage, Filter) for table in stage.known.sharding_tables()]
    return sum({id(part): part.nbytes for part in parts if getattr(part, "size", 0) >= (plan.n_entity or 1)}.values())


def _shard_bytes(sampler: ShardedBatchSampler, plan: Plan) -> Any:
    """[shard]: the bytes of each actor's triples, of their values and of its filter's index."""
    counts, n_sides = sampler.triple_counts, len(sampler.negative_sampler.corruption_scheme)
    rows, columns = counts.reshape(sampler.n_shard, -1).sum(1), counts.sum(0) if counts.ndim > 1 else 0
    details = [stage.details for stage in plan.stages if isinstance(stage, Negatives) and stage.details]
    values = [*sampler.partitioned_triple_set.extra.values(), *(column for each in details for column in each.columns)]
    per_row = sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in values) + 4 * sampler.hrt_freq_weighting
    per_row += _FILTER_BYTES_PER_TRIPLE * n_sides * any(isinstance(stage, Filter) for stage in plan.stages)
    return 12 * (rows + columns) + per_row * rows
