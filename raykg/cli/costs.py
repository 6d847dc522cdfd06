"""What serving a sampler costs: padding, and memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from raykg.cli.graphs import Graph, ShardedDataset
from raykg.loading.feed import Feed

if TYPE_CHECKING:
    from raykg.samplers.batch import ShardedBatchSampler

_ACTOR_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels
_DRIVER_PROCESS_BYTES = 350 << 20  # the same, and torch
_FILTER_BYTES_PER_TRIPLE = 16
_PARTITIONED_BYTES_PER_TRIPLE = 20  # the ids, and the row in the input


def balance(sampler: ShardedBatchSampler) -> dict[str, Any]:
    """Every partition fills as many slots an epoch as the largest needs."""
    counts = sampler.triple_counts
    n_slots = sampler._n_steps * sampler.partition_sample_size * counts.size
    return {
        "counts": counts.tolist(),
        "smallest": int(counts.min()),
        "largest": int(counts.max()),
        "steps": sampler._n_steps,
        "padding": 1 - int(counts.sum()) / n_slots,
        "padding_from_imbalance": 1 - float(counts.mean() / counts.max()),
    }


def memory(graph: Graph, sampler: ShardedBatchSampler, buffer_size: int, buffer_bytes: int) -> dict[str, int]:
    """Estimates in bytes, for one actor a shard once it is serving. "total" is for a run on one machine."""
    job, shards = sampler._job("bess", None), range(sampler.n_shard)
    feed = Feed(job.plan, None, shards, True, False, buffer_size, buffer_bytes, timeout=0)
    feed.check_fits(sampler._shrinking_advice)
    slot, n_slots = feed.lay_out_ring(sampler.n_shard)
    data = _shard_bytes(sampler)
    driver = _DRIVER_PROCESS_BYTES
    if isinstance(graph, ShardedDataset):
        labels = [each.to_arrow().nbytes for each in (graph.dataset.entity_dict, graph.dataset.relation_dict) if each]
        driver += 12 * (sum(graph.splits.values()) + graph.n_entity) + sum(labels)
        driver += _PARTITIONED_BYTES_PER_TRIPLE * len(sampler.partitioned_triple_set)
    shared = {"driver": driver, "ring": slot.nbytes * n_slots, "tables": sum(t.nbytes for t in job.tables.values())}
    total = sum(shared.values()) + int(data.sum()) + _ACTOR_PROCESS_BYTES * sampler.n_shard
    return {"largest_actor": _ACTOR_PROCESS_BYTES + int(data.max()), **shared, "total": total}


def _shard_bytes(sampler: ShardedBatchSampler) -> Any:
    """[shard]"""
    counts = sampler.triple_counts
    rows, columns = counts.reshape(sampler.n_shard, -1).sum(1), counts.sum(0) if counts.ndim > 1 else 0
    n_sides, negatives = len(sampler._grid.sides), sampler._built_in_negatives
    about = [negatives._about[side] for side in sampler._grid.sides] if negatives and negatives._about else []
    per_row = sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in about)
    per_row += 4 * sampler.hrt_freq_weighting + _FILTER_BYTES_PER_TRIPLE * n_sides * (sampler._known is not None)
    return 12 * (rows + columns) + per_row * rows
