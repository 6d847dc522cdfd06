"""Partitioned sets: undoing the sharding gives back the input."""

import numpy as np
import pytest

from helpers import random_triples
from raykg import KGDataset, PartitionedTripleSet, Sharding

N_ENTITY, N_RELATION = 40, 3
TYPES = {"drug": 0, "gene": 11, "disease": 30}
LOCAL_COLUMNS = {"ht_shardpair": [0, 2], "h_shard": [0], "t_shard": [2]}
TRIPLES = random_triples(200, N_ENTITY, N_RELATION)
SHARDING = Sharding.create(N_ENTITY, 3, 0, list(TYPES.values()))


def dataset(triples=TRIPLES, types=TYPES, **candidates):
    candidates = {name: {"test": rows} for name, rows in candidates.items()}
    return KGDataset(N_ENTITY, N_RELATION, {"train": TRIPLES[:5], "test": triples}, type_offsets=types, **candidates)


def from_dataset(data=None, sharding=SHARDING, part="test", **options):
    return PartitionedTripleSet.create_from_dataset(data or dataset(), part, sharding, **options)


def from_queries(queries=TRIPLES[:, :2], mode="hr", data=None, **options):
    return PartitionedTripleSet.create_from_queries(data or dataset(), SHARDING, queries, mode, **options)


def candidates(n_rows, seed=0, width=4):
    return np.random.default_rng(seed).integers(N_ENTITY, size=(n_rows, width))


def unsharded(made):
    """Global triples in input order, from the public attributes alone."""
    columns, end = LOCAL_COLUMNS[made.partition_mode], 0
    assert made.triple_counts.shape == made.triple_offsets.shape == (made.sharding.n_shard,) * len(columns)
    triples = np.array(made.triples)
    for shards in np.ndindex(made.triple_counts.shape):
        assert made.triple_offsets[shards] == end
        rows = slice(end, end + made.triple_counts[shards])
        end = rows.stop
        assert sorted(made.triple_sort_idx[rows]) == list(made.triple_sort_idx[rows])
        for shard, column in zip(shards, columns):
            triples[rows, column] = made.sharding.shard_and_idx_to_entity[shard, triples[rows, column]]
    assert sorted(made.triple_sort_idx) == list(range(end))
    return triples[np.argsort(made.triple_sort_idx)]


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("mode", LOCAL_COLUMNS)
@pytest.mark.parametrize(("n_triple", "n_shard"), [(200, 1), (200, 3), (200, 16), (1, 3), (0, 3)])
def test_unsharding_gives_the_input_and_then_its_inverses(n_triple, n_shard, mode, inverse):
    sharding = Sharding.create(N_ENTITY, n_shard, 0)
    made = from_dataset(dataset(TRIPLES[:n_triple]), sharding, partition_mode=mode, add_inverse_triples=inverse)
    expected = TRIPLES[:n_triple].tolist()
    expected += [[t, r + N_RELATION, h] for h, r, t in expected if inverse]
    assert unsharded(made).tolist() == expected
    types = [[(e >= 11) + (e >= 30) for e in expected[row][::2]] for row in made.triple_sort_idx]
    assert made.types.tolist() == types
    assert (made.sharding, made.partition_mode, made.inverse_triples, made.dummy) == (sharding, mode, inverse, "none")
    assert (made.triples.dtype, made.triple_counts.dtype, made.triple_offsets.dtype) == (np.int32, np.int64, np.int64)


@pytest.mark.parametrize("n_shard", [256, 257])
def test_more_blocks_than_16_bits_can_number(n_shard):
    triples = random_triples(5000, 600)
    sharding = Sharding.create(600, n_shard, 0)
    made = from_dataset(KGDataset(600, 5, {"test": triples}), sharding)
    blocks = sharding.entity_to_shard[triples[made.triple_sort_idx][:, ::2]].tolist()
    assert blocks == sorted(blocks)
    assert np.repeat(np.arange(n_shard**2), made.triple_counts.ravel()).tolist() == [h * n_shard + t for h, t in blocks]


def test_the_default_is_blocks_without_inverses_types_or_candidates():
    made = from_dataset(dataset(types=None, neg_tails=candidates(1)), Sharding.create(N_ENTITY, 3, 0), "train")
    assert (made.partition_mode, made.inverse_triples) == ("ht_shardpair", False)
    assert made.types is made.neg_heads is made.neg_tails is None


@pytest.mark.parametrize(("n_heads", "n_tails"), [(1, 1), (200, 200), (1, 200)])
def test_candidates_follow_their_triples_and_swap_for_inverses(n_heads, n_tails):
    heads, tails = candidates(n_heads, 1), candidates(n_tails, 2)
    data = dataset(neg_heads=heads, neg_tails=tails)
    made = from_dataset(data)
    for found, rows in ((made.neg_heads, heads), (made.neg_tails, tails)):
        np.testing.assert_array_equal(found, rows if len(rows) == 1 else rows[made.triple_sort_idx])
    made = from_dataset(data, add_inverse_triples=True)
    for found, own, other in ((made.neg_heads, heads, tails), (made.neg_tails, tails, heads)):
        expected = [own[row % len(own)] if row < 200 else other[row % len(other)] for row in made.triple_sort_idx]
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("has_truth", [False, True])
@pytest.mark.parametrize(
    ("mode", "asked", "answer", "partition_mode", "side"),
    [("hr", [0, 1], 2, "h_shard", "tail"), ("rt", [1, 2], 0, "t_shard", "head")],
)
def test_queries_are_partitioned_by_the_entity_that_they_have(mode, asked, answer, partition_mode, side, has_truth):
    given = candidates(200)
    made = from_queries(TRIPLES[:, asked], mode, ground_truth=TRIPLES[:, answer] if has_truth else None, negative=given)
    assert (made.partition_mode, made.dummy) == (partition_mode, "none" if has_truth else side)
    columns = [0, 1, 2] if has_truth else asked
    np.testing.assert_array_equal(unsharded(made)[:, columns], TRIPLES[:, columns])
    np.testing.assert_array_equal(getattr(made, f"neg_{side}s"), given[made.triple_sort_idx])
    assert (made.neg_heads if side == "tail" else made.neg_tails) is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, range(N_ENTITY)),
        ({"negative_type": "drug"}, range(11)),
        ({"negative_type": "gene"}, range(11, 30)),
        ({"negative_type": "disease"}, range(30, N_ENTITY)),
        ({"negative": [[5, 3, 5]], "negative_type": "gene"}, [5, 3, 5]),
    ],
)
def test_a_querys_candidates_are_those_given_else_a_whole_type_else_everyone(options, expected):
    assert from_queries(**options).neg_tails.tolist() == [list(expected)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_dataset(part="valid"), ValueError, "part must be one of 'train', 'test', not 'valid'"),
        (lambda: from_dataset(partition_mode="ht"), ValueError, "partition_mode must be one of"),
        (lambda: from_dataset(add_inverse_triples="no"), TypeError, "add_inverse_triples must be True or False"),
        (lambda: from_dataset({"test": TRIPLES}), TypeError, "dataset must be a KGDataset"),
        (lambda: from_dataset(sharding=3), TypeError, "sharding must be a Sharding"),
        (lambda: from_dataset(sharding=Sharding.create(41, 3, 0)), ValueError, "41 entities and the dataset has 40"),
        (lambda: from_dataset(sharding=Sharding.create(40, 3, 0, [0, 12, 30])), ValueError, r"start at \[0, 12, 30\]"),
        (lambda: from_dataset(dataset(neg_tails=candidates(1)), add_inverse_triples=True), ValueError, "needs both"),
        (
            lambda: from_dataset(
                dataset(neg_heads=candidates(1, width=2), neg_tails=candidates(1)), add_inverse_triples=True
            ),
            ValueError,
            "equally many candidates",
        ),
        (
            lambda: from_dataset(KGDataset(N_ENTITY, 2**30 + 1, {"test": TRIPLES}), add_inverse_triples=True),
            ValueError,
            "n_relation_type, with inverse triples, must be at most",
        ),
        (lambda: from_queries(mode="ht"), ValueError, "query_mode must be one of 'hr', 'rt'"),
        (lambda: from_queries(TRIPLES), ValueError, r"queries must have shape \[query, 2\], not \[200, 3\]"),
        (lambda: from_queries([[40, 0]]), ValueError, "column 0 of queries holds 40"),
        (lambda: from_queries([[39, 0]], "rt"), ValueError, "column 0 of queries holds 39"),
        (lambda: from_queries([[0.0, 1.0]]), TypeError, "integer ids"),
        (lambda: from_queries(ground_truth=[1, 2]), ValueError, r"ground_truth must have shape \[200\]"),
        (lambda: from_queries([[0, 0]], ground_truth=[40]), ValueError, "ground_truth holds 40"),
        (lambda: from_queries(negative=candidates(7)), ValueError, "each of 200 queries, not 7"),
        (lambda: from_queries(negative=[[-2]]), ValueError, "negative holds -2"),
        (lambda: from_queries(negative_type="cell"), ValueError, "one of 'drug', 'gene', 'disease', not 'cell'"),
        (lambda: from_queries(data=dataset(types=None), negative_type="gene"), ValueError, "has no entity types"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
