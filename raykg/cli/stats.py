"""The numbers of `raykg inspect`. It reads a shard, a chunk or a part of the labels at a time, so any store fits."""

from __future__ import annotations

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.graph.dataset import KGDataset
from raykg.graph.shards import HEAD, RELATION, TAIL, Partition
from raykg.ids import dates
from raykg.ids.labels import MISSING
from raykg.ids.times import TIME
from raykg.ingest.audit import audit, count_not_after_train
from raykg.loading.handle import DEFAULT_BYTES, Handle
from raykg.readers.interface import extra_column
from raykg_actors.hosts import Rank

if TYPE_CHECKING:
    from raykg import PartitionedTripleSet, ShardedBatchSampler, Store
    from raykg.ids.vocabulary import IdSpace

_N_HUBS = 5
_ACTOR_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels
_DRIVER_PROCESS_BYTES = 350 << 20  # the same, and torch
_PARTITIONED_BYTES_PER_TRIPLE = 20  # the ids, and the row in the input


class GraphStats(NamedTuple):
    """What `raykg inspect` counts, for one shard or for the whole graph."""

    findings: dict[str, Counter[str]]
    """As `KGDataset.audit` gives."""
    relations: dict[str, set[int]]
    """Those that each split of a store uses."""
    degrees: Counter[int]
    """How many entities have each degree in the chosen split."""
    hubs: list[tuple[int, int]]
    """The highest degrees, each with its entity."""


def survey(graph: KGDataset | Store, chosen: str) -> GraphStats:
    """Counts over a whole graph, and a store shard by shard. Degrees are those in the `chosen` split."""
    if isinstance(graph, KGDataset):
        degree = sum(np.bincount(graph.triples[chosen][:, end], minlength=graph.n_entity) for end in (HEAD, TAIL))
        findings = {name: Counter(counts) for name, counts in graph.audit().items()}
        return GraphStats(findings, {}, *_degrees_and_hubs(degree, np.arange(graph.n_entity)))
    sets, n_relation = {name: graph.triples(name) for name in graph.splits}, graph.n_relation_type
    whole = GraphStats({name: Counter() for name in sets}, {name: set() for name in sets}, Counter(), [])
    for part in sets[chosen].by_shard.map(partial(_survey_shard, sets, n_relation, chosen)):
        for name in sets:
            whole.findings[name].update(part.findings[name])
            whole.relations[name].update(part.relations[name])
        whole.degrees.update(part.degrees)
        whole.hubs[:] = sorted(whole.hubs + part.hubs, key=lambda hub: (-hub[0], hub[1]))[:_N_HUBS]
    for name in sets.keys() - {"train"}:
        whole.findings[name]["unseen_relations"] = len(whole.relations[name] - whole.relations.get("train", set()))
    for name, counts in whole.findings.items():
        if counts["duplicates"] and graph.extra_dtypes:  # The shards do not show that their columns differ.
            counts["duplicates"] = graph.count_duplicates(name)
    timed = sets if graph.has_time else {}
    times = {name: (row[TIME] for _, row in graph.iter_triples(name, [TIME])) for name in timed}
    for name, n_row in count_not_after_train(times).items():
        whole.findings[name]["not_after_train"] = n_row
    return whole


def _survey_shard(sets: Mapping[str, PartitionedTripleSet], n_relation: int, chosen: str, shard: int) -> GraphStats:
    sharding = sets[chosen].sharding
    entities, size = sharding.shard_and_idx_to_entity, int(sharding.shard_counts[shard])
    partitions: dict[str, Partition] = {name: triples.by_shard.partition(shard) for name, triples in sets.items()}
    findings: dict[str, Counter[str]] = {name: Counter() for name in sets}
    # A triple's copies are in its own block, and its mirror's in the opposite one.
    blocks = {name: _opposite_blocks(partition, entities) for name, partition in partitions.items()}
    for name, found in audit(blocks, sharding.n_entity, n_relation).items():
        findings[name].update(found)

    degrees = {
        name: sum(np.bincount(partition.on_shard(end)[:, end], minlength=size) for end in (HEAD, TAIL))
        for name, partition in partitions.items()
    }
    for name in sets.keys() - {"train"}:
        findings[name]["unseen_entities"] = int(np.count_nonzero((degrees[name] > 0) & (degrees.get("train", 0) == 0)))
    relations = {name: set(np.unique(partition.row[:, RELATION]).tolist()) for name, partition in partitions.items()}
    return GraphStats(findings, relations, *_degrees_and_hubs(degrees[chosen], entities[shard]))


def _degrees_and_hubs(degree: Any, entities: NDArray[Any]) -> tuple[Counter[int], list[tuple[int, int]]]:
    histogram = Counter(dict(zip(*(values.tolist() for values in np.unique(degree, return_counts=True)))))
    hubs = np.argsort(-degree, kind="stable")[:_N_HUBS]
    return histogram, list(zip(degree[hubs].tolist(), entities[hubs].tolist()))


def _opposite_blocks(partition: Partition, entities: NDArray[np.int32]) -> NDArray[np.int32]:
    """Blocks (shard, other) and (other, shard), for this shard itself and every later one, in global ids."""
    shard, counts = partition.shard, partition.counts
    others = np.arange(shard, len(counts))
    tails, heads = others.repeat(counts[shard, shard:]), others[1:].repeat(counts[shard + 1 :, shard])
    row, column = partition.row[counts[shard, :shard].sum() :], partition.column[counts[: shard + 1, shard].sum() :]
    return np.concatenate(
        [
            np.column_stack([entities[head, block[:, HEAD]], block[:, RELATION], entities[tail, block[:, TAIL]]])
            for head, tail, block in ((shard, tails, row), (heads, shard, column))
        ]
    )


def survey_columns(graph: KGDataset | Store) -> dict[str, dict[str, Any]]:
    """Returns, for each column over all splits, its dtype, number of labels, missing values and extremes, for JSON."""
    spaces = {name: graph.vocabulary.spaces.get(extra_column(name)) for name in graph.extra_dtypes}
    n_missing = dict.fromkeys(spaces, 0)
    extremes: dict[str, list[Any]] = {name: [] for name in spaces}
    for split in graph.splits if spaces else ():
        for _, columns in graph.iter_triples(split, list(spaces)):
            for name, values in columns.items():
                present = values[values != MISSING] if spaces[name] else values[~np.isnan(values)]
                n_missing[name] += len(values) - len(present)
                if len(present) and not spaces[name]:
                    extremes[name] += [present.min().item(), present.max().item()]
    ends = {name: _ends(space) if space else sorted(extremes[name]) or [None] for name, space in spaces.items()}
    if graph.time_unit and extremes[TIME]:
        ends[TIME] = np.array(ends[TIME], f"M8[{graph.time_unit}]").astype(str).tolist()
    return {
        name: {
            "dtype": graph.extra_dtypes[name].name,
            "labels": space.size if space else None,
            "missing": n_missing[name],
            "lowest": _for_json(ends[name][0]),
            "highest": _for_json(ends[name][-1]),
        }
        for name, space in spaces.items()
    }


def _ends(space: IdSpace) -> list[Any]:
    """Returns some labels in ascending order, from the lowest to the highest. Dates go by time."""
    if space.parts[0]().type == pa.large_string():
        parsed = dates.parse(load() for load in space.parts)
        with contextlib.suppress(ValueError):  # They were kept as text, and could mean two things.
            if parsed.stray is None and parsed.is_date.any():
                order = np.lexsort(parsed.instants()[::-1])
                ids = order[parsed.is_date[order]][[0, -1]].tolist()
                return list(map(space.look_up(ids).get, ids))
    return sorted(label for load in space.parts for label in _extremes(load())) or [None]


def _extremes(labels: pa.Array) -> list[Any]:
    """`min_max` takes no durations, so this sorts."""
    return labels.take(np.asarray(pc.sort_indices(labels))[[0, -1]]).to_pylist() if len(labels) else []


def _for_json(value: Any) -> Any:
    """JSON has no dates, times or infinities, so those become text."""
    return value if value is None or (isinstance(value, (int, float)) and math.isfinite(value)) else str(value)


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


def memory(
    graph: KGDataset | Store, sampler: ShardedBatchSampler, buffer_size: int, buffer_bytes: int | None
) -> dict[str, int]:
    """Estimates in bytes, for one actor a shard once it is serving. "total" is for a run on one machine.

    If a "step" does not fit in `buffer_bytes`, they are for the smallest ring that holds one.
    """
    plan = sampler.batch_plan("bess", None)
    handle = Handle.of(plan, Rank(), buffer_size=buffer_size, buffer_bytes=sys.maxsize)
    handle = replace(
        handle, buffer_bytes=buffer_bytes if fits_in_ring(handle.step_bytes, buffer_bytes) else handle.step_bytes
    )
    slot, n_slots = handle.lay_out_ring(sampler.n_shard)
    (per_triple, tables), counts = plan.cost(), sampler.triple_counts
    by_head, by_tail = counts.reshape(sampler.n_shard, -1).sum(1), counts.sum(0) if counts.ndim > 1 else 0
    data = 12 * (by_head + by_tail) + per_triple * by_head  # [shard]
    driver = _DRIVER_PROCESS_BYTES
    if isinstance(graph, KGDataset):
        labels = [each.to_arrow().nbytes for each in (graph.entity_dict, graph.relation_dict) if each]
        driver += 12 * (sum(graph.splits.values()) + graph.n_entity) + sum(labels)
        driver += _PARTITIONED_BYTES_PER_TRIPLE * len(sampler.partitioned_triple_set)
    shared = {"driver": driver, "ring": slot.nbytes * n_slots, "tables": tables}
    total = sum(shared.values()) + int(data.sum()) + _ACTOR_PROCESS_BYTES * sampler.n_shard
    return {
        "largest_actor": _ACTOR_PROCESS_BYTES + int(data.max()),
        **shared,
        "step": handle.step_bytes,
        "total": total,
    }


def fits_in_ring(step_bytes: int, buffer_bytes: int | None) -> bool:
    """Whether a loader accepts a step of this size."""
    return step_bytes <= (buffer_bytes or DEFAULT_BYTES)
