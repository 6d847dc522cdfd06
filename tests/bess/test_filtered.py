"""The filter at its extremes."""

from functools import partial

import numpy as np
import pytest

import raykg
from helpers import in_process, one_epoch, partitioned, random_triples, rigid_sampler


@pytest.mark.parametrize("kind", ["candidates", "uniform"])
@pytest.mark.parametrize("n_entity", [8, 40])
def test_a_query_whose_every_candidate_is_true_is_masked_whole(n_entity, kind):
    everyone = np.arange(n_entity)
    triples = partitioned(np.array([(h, 0, t) for h in everyone for t in everyone]), n_entity=n_entity)
    negatives = raykg.RandomShardedNegativeSampler(9, triples.sharding, 0, "ht", False)
    if kind == "candidates":
        negatives = raykg.TripleBasedShardedNegativeSampler(everyone, everyone, triples.sharding, "ht", 0)
    with in_process(rigid_sampler(triples, raykg.FilteredNegativeSampler(negatives))) as loader:
        usable = [batch.negative_mask.any().item() for batch in loader]
    assert usable == [False] * len(loader)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("scheme", ["h", "t"])
def test_hubs_with_a_million_neighbours_and_with_a_few_thousand_are_exact(scheme, flat):
    n_entity, rng = 1_500_000, np.random.default_rng(0)
    is_answer = rng.random((2, n_entity)) < [[0.7], [0.005]]
    relations, answers = np.nonzero(is_answer)
    known = np.column_stack([np.full(len(answers), 17), relations, answers])
    known = known if scheme == "t" else known[:, ::-1]
    triples = partitioned(np.concatenate([known[:20], known[-20:]]), 2, n_entity=n_entity)
    negatives = raykg.RandomShardedNegativeSampler(3000, triples.sharding, 0, scheme, False, flat)
    sampler = rigid_sampler(triples, raykg.FilteredNegativeSampler(negatives, known), shard_bs=64, batches_per_step=1)
    with in_process(sampler, layout="global") as loader:
        batch = next(iter(loader))
    real, relation = batch.triple_mask.numpy(), batch.relation.numpy()
    expected = ~is_answer[relation[..., None], batch.negative.numpy()]
    assert not expected[real & (relation == 1)].all()
    np.testing.assert_array_equal(batch.negative_mask.numpy()[real], expected[real])


def test_relations_that_agree_in_their_low_bits_are_kept_apart():
    relations = np.array([1, 1 + 2**16, 1 + 2**30, 2**31 - 2])
    graph = random_triples(300, 12, 4)
    graph[:, 1] = relations[graph[:, 1]]
    triples, known = partitioned(graph, n_entity=12, n_relation=2**31 - 1), set(map(tuple, graph.tolist()))
    everyone = raykg.TripleBasedShardedNegativeSampler(None, np.arange(12), triples.sharding, "t", 0)
    with in_process(rigid_sampler(triples, raykg.FilteredNegativeSampler(everyone)), layout="global") as loader:
        batch = next(iter(loader))
    for place in np.ndindex(*batch.head.shape):
        head, relation, tails = batch.head[place].item(), batch.relation[place].item(), batch.negative[place[:2]][0]
        assert batch.negative_mask[place].tolist() == [(head, relation, tail) not in known for tail in tails.tolist()]


def test_nothing_known_masks_nothing():
    triples = partitioned()
    negatives = raykg.RandomShardedNegativeSampler(9, triples.sharding, 0, "ht", False)
    with in_process(rigid_sampler(triples, raykg.FilteredNegativeSampler(negatives, np.zeros((0, 3), int)))) as loader:
        assert next(iter(loader)).negative_mask.all()


@pytest.mark.parametrize(
    "form", ["array", "array with some inverses", "sets", pytest.param("store", marks=pytest.mark.ray)]
)
@pytest.mark.parametrize("sampled", ["ht_shardpair", "t_shard", "queries"])
def test_the_inverses_of_known_triples_are_known(form, sampled, request, tmp_path):
    rows = random_triples(200, 12, 2)
    inverses = rows[:, ::-1] + [0, 2, 0]
    graph, sharding = (
        raykg.KGDataset(12, 2, {"train": rows[:100], "valid": rows[100:]}),
        raykg.Sharding.create(12, 2, 0),
    )
    split = partial(raykg.PartitionedTripleSet.create_from_dataset, graph, sharding=sharding)
    if form == "store":
        request.getfixturevalue("cluster")
        store = raykg.prepare(graph, tmp_path / "store", 2)
        known = [store.triples("train", "t_shard"), store.triples("valid")]
    elif form == "sets":
        known = [split("train", add_inverse_triples=True), split("valid", partition_mode="t_shard")]
    else:
        known = rows if form == "array" else np.concatenate([rows, inverses[:100]])
    if sampled == "queries":
        triples = raykg.PartitionedTripleSet.create_from_queries(graph, sharding, inverses[:, :2], "hr")
    else:
        triples = split("train", partition_mode=sampled, add_inverse_triples=True)
    is_known = np.zeros((12, 4, 12), bool)
    is_known[tuple(np.concatenate([rows, inverses]).T)] = True

    everyone = raykg.TripleBasedShardedNegativeSampler(None, np.arange(12), sharding, "t", 0)
    sampler = rigid_sampler(triples, raykg.FilteredNegativeSampler(everyone, known))
    for batch in one_epoch(in_process(sampler, layout="global")):
        expected = ~is_known[batch["head"][..., None], batch["relation"][..., None], batch["negative"]]
        np.testing.assert_array_equal(batch["negative_mask"], expected)
    for batch in one_epoch(in_process(raykg.PaddedBatchSampler(raykg.AnswerLists(triples, known=known), 8, 1, 0))):
        n_answers = is_known[batch["head"], batch["relation"]].sum(-1) * batch["sample_mask"]
        np.testing.assert_array_equal(batch["answers_mask"].sum(-1), n_answers)
