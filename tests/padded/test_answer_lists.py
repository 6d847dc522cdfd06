from collections import defaultdict

import numpy as np
import pytest

import raykg
from helpers import in_process, one_epoch, partitioned, random_triples
from samples import real_samples, unpadded

GRAPH = random_triples(1500, n_entity=60)


def grouped(triples, side):
    lists = defaultdict(set)
    for h, r, t in triples.tolist():
        lists[(h, r) if side == "tail" else (t, r)].add(t if side == "tail" else h)
    return {query: sorted(answers) for query, answers in lists.items()}


def served(source, **options):
    samples = real_samples(one_epoch(in_process(raykg.PaddedBatchSampler(source, 8, 2, seed=0, **options))))
    entity = "head" if "head" in samples[0] else "tail"
    assert all(source.by_shard.sharding.entity_to_shard[s[entity]] == s["shard"] for s in samples)
    lists = {(s[entity], s["relation"]): unpadded(s, "answers") for s in samples}
    assert len(lists) == len(samples)
    return lists


@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard", "t_shard"])
@pytest.mark.parametrize("side", ["tail", "head"])
def test_each_query_comes_once_from_its_shard_with_ascending_answers(mode, side):
    source = raykg.AnswerLists(partitioned(GRAPH, mode=mode, n_entity=60), side)
    assert served(source, read_ahead=3) == grouped(GRAPH, side)


@pytest.mark.parametrize("side", ["tail", "head"])
@pytest.mark.parametrize("as_sets", [False, True])
def test_answers_come_from_known_alone(side, as_sets):
    asked, known = GRAPH[:200], GRAPH[200:500]
    sets = [partitioned(known[:100], n_entity=60), partitioned(known[100:], mode="h_shard", n_entity=60)]
    source = raykg.AnswerLists(partitioned(asked, mode="t_shard", n_entity=60), side, sets if as_sets else known)
    expected = {query: grouped(known, side).get(query, []) for query in grouped(asked, side)}
    assert served(source) == expected
    assert [] in expected.values()


def test_queries_without_ground_truth_take_their_answers_from_known():
    dataset, sharding = raykg.KGDataset(60, 5, {"train": GRAPH}), raykg.Sharding.create(60, 4, seed=0)
    queries = raykg.PartitionedTripleSet.create_from_queries(dataset, sharding, GRAPH[:, :2], "hr")
    assert served(raykg.AnswerLists(queries, known=GRAPH)) == grouped(GRAPH, "tail")
    with pytest.raises(ValueError, match="pass the true triples as known"):
        raykg.AnswerLists(queries)
    with pytest.raises(ValueError, match="side must be 'tail'"):
        raykg.AnswerLists(queries, "head", GRAPH)


def test_a_shard_without_queries_gives_only_filler():
    triples = np.array([[7, 1, 3], [7, 1, 2]])
    assert served(raykg.AnswerLists(partitioned(triples))) == {(7, 1): [2, 3]}


def hub_graph():
    return partitioned(np.concatenate([GRAPH, [[61, 3, tail] for tail in range(150)]]))


def test_cutting_is_refused_unless_allowed_and_then_counted():
    with pytest.raises(ValueError, match=r"head 61 and relation 3.*length 150.*allow_truncation"):
        raykg.PaddedBatchSampler(raykg.AnswerLists(hub_graph()), 8, 2, seed=0, max_length=149)
    raykg.PaddedBatchSampler(raykg.AnswerLists(hub_graph()), 8, 2, seed=0, max_length=150)

    source = raykg.AnswerLists(hub_graph(), allow_truncation=True)
    assert served(source, max_length=100)[61, 3] == list(range(100))
    loader = in_process(raykg.PaddedBatchSampler(source, 8, 2, seed=0, max_length=100))
    one_epoch(loader)
    assert loader.stats()["truncated_samples"] == 1


def test_a_step_too_large_for_the_ring_names_the_longest_sample():
    sampler = raykg.PaddedBatchSampler(raykg.AnswerLists(hub_graph()), 8, 2, seed=0)
    with pytest.raises(ValueError, match=r"buffer_bytes.*head 61 and relation 3"):
        in_process(sampler, buffer_bytes=20_000)
