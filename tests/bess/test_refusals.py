"""Impossible samplers are refused at construction, and doubtful ones warned of."""

import warnings

import numpy as np
import pytest

import raykg
from helpers import partitioned, random_triples, rigid_sampler, uniform_negatives

TYPES = {"a": 0, "b": 90}
TRIPLES = partitioned(type_offsets=TYPES)
SHARDING, OTHER_SHARDING = TRIPLES.sharding, raykg.Sharding.create(200, 4, seed=6, type_offsets=TYPES)
NOTHING = raykg.PlaceholderNegativeSampler("t")


def uniform(sharding=SHARDING, n_negative=4, seed=0, scheme="t", local=False):
    return raykg.RandomShardedNegativeSampler(n_negative, sharding, seed, scheme, local)


def typed(types, sharding=SHARDING):
    return raykg.TypeBasedShardedNegativeSampler(types, 4, sharding, "t", False, 0)


def weighted(weights, sharding=SHARDING):
    return raykg.WeightedShardedNegativeSampler(weights, 4, sharding, 0, "t", False)


def candidates(heads, tails, scheme="t", sharding=SHARDING, **options):
    heads, tails = (np.zeros(rows, int) if isinstance(rows, tuple) else rows for rows in (heads, tails))
    return raykg.TripleBasedShardedNegativeSampler(heads, tails, sharding, scheme, 0, **options)


def rigid(negatives=NOTHING, triples=TRIPLES, **options):
    return rigid_sampler(triples, negatives, **options)


def random(triples):
    return raykg.RandomShardedBatchSampler(triples, NOTHING, 16, 1, 0)


def filtered(known, triples=TRIPLES, scheme="t"):
    return rigid(raykg.FilteredNegativeSampler(uniform(scheme=scheme), known), triples)


def from_dataset(sharding=SHARDING, **options):
    dataset = raykg.KGDataset(200, 5, {"train": random_triples()})
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding, **options)


def queries():
    dataset = raykg.KGDataset(200, 5, {"train": random_triples()})
    return raykg.PartitionedTripleSet.create_from_queries(dataset, SHARDING, random_triples()[:, :2], "hr")


BAD_VALUES = {
    "is not the triples' .* pass triples.sharding": lambda: rigid(uniform(OTHER_SHARDING)),
    r"n_shard=2.*\) is not the triples'": lambda: rigid(uniform(raykg.Sharding.create(200, 2, 5))),
    "is not the triples'": lambda: rigid(raykg.FilteredNegativeSampler(weighted(np.ones(200), OTHER_SHARDING))),
    "or has another seed": lambda: rigid(candidates(None, (1, 3), sharding=OTHER_SHARDING)),
    "n_negative must be at least 1, not 0": lambda: uniform(n_negative=0),
    "seed must be at least 0, not -1": lambda: uniform(seed=-1),
    "corruption_scheme must be one of 'h', 't', 'ht', not 'th'": lambda: uniform(scheme="th"),
    "corruption_scheme must be one of .* not None": lambda: rigid(raykg.ShardedNegativeSampler()),
    "negatives that a shard supplies for one batch must be at most": lambda: rigid(uniform(n_negative=2**30)),
    "pass type_offsets to Sharding.create": lambda: typed(np.zeros((3000, 2), int), partitioned().sharding),
    "triple_types is None": lambda: typed(None),
    "triple_types holds 2": lambda: typed(np.full((3000, 2), 2)),
    "rows for 7 triples, but the set has 3000": lambda: rigid(typed(np.zeros((7, 2), int))),
    "entity_weights are all zero": lambda: weighted(np.zeros(200)),
    r"entity_weights must have shape \[200\], not \[199\]": lambda: weighted(np.ones(199)),
    "entity 3 has -1": lambda: weighted(np.where(np.arange(200) == 3, -1, 1)),
    "entity 0 has nan": lambda: weighted(np.full(200, np.nan)),
    "entity 0 has inf": lambda: weighted(np.full(200, np.inf)),
    "rows for 2999 triples, but the set has 3000": lambda: rigid(candidates(None, (2999, 3))),
    "'ht' needs negative_heads": lambda: candidates(None, (1, 3), "ht"),
    "'t' needs negative_tails": lambda: candidates((1, 3), (1, 0)),
    "negative_tails holds 200": lambda: candidates(None, [[0, 200]]),
    "negative_tails must be equally long, but row 0 has 2 values and row 2 has 1; cut or fill": lambda: candidates(
        None, [[0, 1], [2, 3], [4]]
    ),
    "negative_heads must be equally long": lambda: candidates(np.array([[0, 1], [2]], object), None, "h"),
    "negative_heads holds -2": lambda: candidates([[-2]], None, "h"),
    r"one row or equally many, not \[5, 3\] and \[6, 3\]": lambda: candidates((5, 3), (6, 3), "ht"),
    "return_sort_idx needs equally many": lambda: candidates((1, 3), (1, 4), "ht", return_sort_idx=True),
    "draws nothing to filter": lambda: raykg.FilteredNegativeSampler(NOTHING),
    "filtered already": lambda: raykg.FilteredNegativeSampler(raykg.FilteredNegativeSampler(uniform())),
    r"known must have shape \[triple, 3\]": lambda: filtered(np.zeros((4, 2), int)),
    r"\[triple, 3\], not be a list of 2 arrays; join them": lambda: filtered([random_triples(4), random_triples(5)]),
    "list of 3 arrays; join them with numpy.concatenate": lambda: filtered([random_triples(4)] * 3),
    "column 2 of known holds 200": lambda: filtered([[0, 0, 200]]),
    "known has another sharding": lambda: filtered([TRIPLES, from_dataset(OTHER_SHARDING)]),
    "pass the true triples as known": lambda: filtered(None, queries()),
    "no tail, so corruption_scheme 'ht' leaves no triple": lambda: filtered([TRIPLES], queries(), "ht"),
    "shard_bs must be at least 1, not 0": lambda: rigid(shard_bs=0),
    "batches_per_step must be at least 1, not 0": lambda: rigid(batches_per_step=0),
    "shard_bs=4 leaves no triple .* multiple of 8": lambda: rigid(uniform(scheme="ht"), shard_bs=4),
    "shard_bs=8 leaves no .* multiple of 16": lambda: rigid(uniform(scheme="ht"), shard_bs=8, duplicate_batch=True),
    "weight_smoothing must be finite and at least 0": lambda: rigid(hrt_freq_weighting=True, weight_smoothing=-1),
    "hrt_freq_weighting needs whole triples": lambda: rigid(triples=queries(), hrt_freq_weighting=True),
    "has no triples": lambda: rigid(triples=partitioned(np.zeros((0, 3), int))),
    "15 of 16 partitions are empty.* RigidShardedBatchSampler": lambda: random(partitioned(random_triples(1))),
}
BAD_TYPES = {
    "n_negative must be an integer, not 4.0": lambda: uniform(n_negative=4.0),
    "sharding must be a Sharding, not int": lambda: uniform(sharding=4),
    "local_sampling must be True or False, not 't'": lambda: uniform(local="t"),
    "entity_weights must hold numbers": lambda: weighted(["1"] * 200),
    "negative_tails must hold integer ids": lambda: candidates(None, [[0.5]]),
    "sampler must be a ShardedNegativeSampler": lambda: raykg.FilteredNegativeSampler(TRIPLES),
    "each of known must be a PartitionedTripleSet": lambda: filtered([TRIPLES, random_triples()]),
    "partitioned_triple_set must be a PartitionedTripleSet": lambda: rigid(triples=random_triples()),
    "negative_sampler must be a ShardedNegativeSampler": lambda: rigid("uniform"),
    "seed must be an integer, not None": lambda: rigid(seed=None),
    "abstract": lambda: raykg.ShardedBatchSampler(TRIPLES, NOTHING, 16, 1, 0),
}
SKEWED = raykg.Sharding.from_partition_book(raykg.RangePartitionBook([40, 200], 0))
DOUBTFUL = {
    "gets 20 triples, not shard_bs=17; .* multiple of 4": lambda: rigid(shard_bs=17),
    "gets 16 triples, not shard_bs=20; .* multiple of 8": lambda: rigid(uniform(scheme="ht"), shard_bs=20),
    r"shards differ 4\.0-fold in their number of entities": lambda: uniform(SKEWED),
    "shards differ .* in their total weight": lambda: weighted(np.where(np.arange(200) == 3, 999, 1)),
    "partitions differ .*-fold in size": lambda: random(from_dataset(SKEWED)),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values(message):
    with pytest.raises(ValueError, match=message):
        BAD_VALUES[message]()


@pytest.mark.parametrize("message", BAD_TYPES)
def test_bad_types(message):
    with pytest.raises(TypeError, match=message):
        BAD_TYPES[message]()


@pytest.mark.parametrize("message", DOUBTFUL)
def test_warnings_point_at_the_callers_line(message):
    with pytest.warns(UserWarning, match=message) as caught:
        DOUBTFUL[message]()
    assert [warning.filename for warning in caught] in ([__file__], [rigid_sampler.__code__.co_filename])


def test_a_known_set_whose_inverses_have_other_ids_is_refused():
    with pytest.raises(ValueError, match="graph of 6 relations"):
        filtered([partitioned(n_relation=6, type_offsets=TYPES)], from_dataset(add_inverse_triples=True))


def test_an_even_set_up_raises_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        random(TRIPLES)
        rigid(raykg.FilteredNegativeSampler(weighted(raykg.degree_weights(TRIPLES))))
    assert not caught


def test_an_equal_sharding_is_as_good_as_the_same_one():
    assert len(rigid(uniform_negatives(partitioned(type_offsets=TYPES)))) == len(rigid())
