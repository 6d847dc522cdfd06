"""What is in a graph's splits, counted one shard at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg.graph.partition import HEAD, RELATION, TAIL, Partition
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.ingest.audit import audit

_N_HUBS = 5


class GraphStats(NamedTuple):
    """What `raykg inspect` counts, for one shard or for the whole graph."""

    findings: dict[str, Counter[str]]
    """As `KGDataset.audit` gives."""
    relations: dict[str, set[int]]
    """Those that each split uses."""
    degrees: Counter[int]
    """How many entities have each degree in the chosen split."""
    hubs: list[tuple[int, int]]
    """The highest degrees, each with its entity."""


def survey(sets: Mapping[str, PartitionedTripleSet], n_relation: int, chosen: str) -> GraphStats:
    """Counts over every shard. `sets` are the splits, as `ht_shardpair`, and degrees are those in the `chosen` one."""
    whole = GraphStats({name: Counter() for name in sets}, {name: set() for name in sets}, Counter(), [])
    for part in sets[chosen].by_shard.map(partial(_survey_shard, sets, n_relation, chosen)):
        for name in sets:
            whole.findings[name].update(part.findings[name])
            whole.relations[name].update(part.relations[name])
        whole.degrees.update(part.degrees)
        whole.hubs[:] = sorted(whole.hubs + part.hubs, key=lambda hub: (-hub[0], hub[1]))[:_N_HUBS]
    for name in sets.keys() - {"train"}:
        whole.findings[name]["unseen_relations"] = len(whole.relations[name] - whole.relations.get("train", set()))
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
        name: sum(np.bincount(partition.around(kept)[:, kept], minlength=size) for kept in (HEAD, TAIL))
        for name, partition in partitions.items()
    }
    for name in sets.keys() - {"train"}:
        findings[name]["unseen_entities"] = int(np.count_nonzero((degrees[name] > 0) & (degrees.get("train", 0) == 0)))
    relations = {name: set(np.unique(partition.row[:, RELATION]).tolist()) for name, partition in partitions.items()}
    degree: Any = degrees[chosen]
    histogram = Counter(dict(zip(*(values.tolist() for values in np.unique(degree, return_counts=True)))))
    hubs = np.argsort(-degree, kind="stable")[:_N_HUBS]
    return GraphStats(findings, relations, histogram, list(zip(degree[hubs].tolist(), entities[shard, hubs].tolist())))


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
