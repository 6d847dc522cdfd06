"""What a newcomer sees on printing a sampler, or on making a common slip."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

import raykg
from helpers import partitioned, random_triples, rigid_sampler, uniform_negatives

TRIPLES = partitioned(random_triples(300))
FIX = r"for batch in raykg\.Loader\(sampler\)"


def padded():
    return raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES), 4, 1, seed=0, max_length=9)


def test_a_sampler_prints_its_data_and_settings():
    negatives = raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES, flat=True))
    assert repr(rigid_sampler(TRIPLES, negatives)) == (
        "<RigidShardedBatchSampler of 300 triples on 4 shards: shard_bs=16, batches_per_step=2, seed=2, "
        "FilteredNegativeSampler(RandomShardedNegativeSampler(n_negative=4, corruption_scheme='t', seed=1, "
        "flat_negative_format=True))>"
    )
    assert repr(raykg.ShardedNegativeSampler()) == "ShardedNegativeSampler(seed=0)"
    n_queries = len(np.unique(random_triples(300)[:, :2], axis=0))
    assert repr(padded()) == (
        f"<PaddedBatchSampler of {n_queries} samples of AnswerLists on 4 shards: shard_bs=4, batches_per_step=1, "
        "seed=0, read_ahead=1, max_length=9>"
    )


def test_iterating_a_sampler_gives_the_fix():
    samplers = rigid_sampler(TRIPLES), raykg.RandomShardedBatchSampler(TRIPLES, uniform_negatives(TRIPLES), 16, 2, 0)
    for iterable in (*samplers, *map(DataLoader, samplers), padded()):
        with pytest.raises(TypeError, match=FIX):
            next(iter(iterable))


def test_a_dataset_as_known_gives_the_fix():
    negatives = raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES), known=raykg.generated_graph())
    with pytest.raises(TypeError, match=r"not a whole KGDataset\. Pass numpy\.concatenate"):
        rigid_sampler(TRIPLES, negatives)


def test_types_that_are_not_ranges_are_named_as_the_cause():
    graph = raykg.KGDataset(200, 5, {"train": random_triples()}, entity_types=[0, 1] * 100, type_dict=["even", "odd"])
    sharding = raykg.Sharding.create(200, 4, 0, graph.type_offsets)
    triples = raykg.PartitionedTripleSet.create_from_dataset(graph, "train", sharding)
    with pytest.raises(ValueError, match=r"one range of ids.*has grown.*SameType"):
        raykg.TypeBasedShardedNegativeSampler(triples.types, 4, sharding, "t", False, 0)
    queries = raykg.PartitionedTripleSet.create_from_queries(graph, sharding, [[0, 0]], "hr", negative_type="odd")
    assert queries.neg_tails.tolist() == [list(range(1, 200, 2))]
