"""Generated graphs, with the skewed degrees of real ones."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

import raykg
from benchmarks.harness.scale import Scale

N_SHARD = 4

# With one seed for both, entities would be ranked and dealt by the same permutation, and all hubs would share a shard.
_GRAPH_SEED, _SHARDING_SEED = 1, 2
_SKEWS = (1.5, 3.0, 4.0)  # of heads, relations and tails
_TYPE_STARTS = {"a": 0.0, "b": 0.12, "c": 0.24, "d": 0.72, "e": 0.88}  # as shares of the entities


class Size(NamedTuple):
    n_entity: int
    n_relation: int
    n_triple: int

    def at(self, scale: Scale) -> Size:
        return Size(scale.of(self.n_entity), self.n_relation, scale.of(self.n_triple))


WIKIKG2 = Size(2_500_604, 535, 16_109_182)
WN18RR = Size(40_943, 11, 86_835)


def skewed_graph(size: Size) -> raykg.KGDataset:
    """An id's rank is a uniform draw raised to a power. At full size, the commonest tail ends 2.5% of the triples."""
    rng = np.random.default_rng(_GRAPH_SEED)
    triples = np.empty((size.n_triple, 3), np.int32)
    for column, (count, skew) in enumerate(zip((size.n_entity, size.n_relation, size.n_entity), _SKEWS)):
        triples[:, column] = count * rng.random(size.n_triple) ** skew
    triples[:, ::2] = rng.permutation(size.n_entity)[triples[:, ::2]]
    return dataset_of(size, triples)


def dataset_of(size: Size, triples: NDArray[np.int32]) -> raykg.KGDataset:
    types = {name: round(start * size.n_entity) for name, start in _TYPE_STARTS.items()}
    return raykg.KGDataset(size.n_entity, size.n_relation, {"train": triples}, type_offsets=types)


def partition(dataset: raykg.KGDataset, n_shard: int = N_SHARD) -> raykg.PartitionedTripleSet:
    types = np.array(list(dataset.type_offsets.values())) if dataset.type_offsets else None
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard, _SHARDING_SEED, types)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)


def write_labelled(dataset: raykg.KGDataset, folder: str) -> Path:
    """A TSV file with labels such as Q4217 and P31."""
    entities = pa.array(f"Q{number}" for number in range(dataset.n_entity))
    relations = pa.array(f"P{number}" for number in range(dataset.n_relation_type))
    columns = [labels.take(ids) for labels, ids in zip((entities, relations, entities), dataset.triples["train"].T)]
    path = Path(folder, "train.tsv")
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    csv.write_csv(pa.table(columns, ["head", "relation", "tail"]), path, options)
    return path
