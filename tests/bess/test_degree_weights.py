"""Weights from degrees."""

from collections import Counter

import numpy as np
import pytest

import raykg
from helpers import partitioned, random_triples

GRAPH = random_triples(150)


@pytest.mark.parametrize("power", [0.75, 0, -1])
@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard", "t_shard"])
def test_a_weight_is_the_degree_to_the_power_and_zero_for_an_absent_entity(mode, power):
    degrees = Counter(GRAPH[:, ::2].ravel().tolist())
    expected = [degrees[entity] ** power if entity in degrees else 0 for entity in range(200)]
    np.testing.assert_allclose(raykg.degree_weights(partitioned(GRAPH, mode=mode), power), expected)


def test_a_querys_missing_answer_does_not_count():
    dataset, sharding = raykg.KGDataset(200, 5, {"train": GRAPH}), raykg.Sharding.create(200, 4, 0)
    queries = raykg.PartitionedTripleSet.create_from_queries(dataset, sharding, GRAPH[:, :2], "hr")
    np.testing.assert_array_equal(raykg.degree_weights(queries, 1), np.bincount(GRAPH[:, 0], minlength=200))
