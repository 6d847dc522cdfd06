"""Known triples grouped by query, against a dict of sets."""

from collections import defaultdict

import numpy as np
import pytest

from helpers import partitioned, random_triples
from raykg.graph.shards import HEAD, TAIL, query_keys_of
from raykg.kernels.answers import NO_QUERY, REPEATED, Answers, count_repeats


def answers_on_shard(sets, shard, end):
    parts, entities = [each.by_shard.partition(shard) for each in sets], sets[0].sharding.shard_and_idx_to_entity
    keys = np.concatenate([query_keys_of(part.on_shard(end), end) for part in parts])
    return Answers.of(keys, np.concatenate([part.other_ends(end, entities) for part in parts]))


@pytest.mark.parametrize("end", [HEAD, TAIL])
def test_keys_keep_apart_the_largest_ids(end):
    entities, relations = [0, 1, 2**16, 10**8, 2**31 - 1], [0, 1, 10**4, 2**16, 2**31 - 1]
    triples = np.array([[e, r, e] for e in entities for r in relations], np.int32)
    triples[:, TAIL - end] = 5
    keys = query_keys_of(triples, end)
    assert keys[0] >= 0
    assert (np.diff(keys) > 0).all()


@pytest.mark.parametrize(
    ("mode", "end"), [("ht_shardpair", HEAD), ("ht_shardpair", TAIL), ("h_shard", HEAD), ("t_shard", TAIL)]
)
@pytest.mark.parametrize("bucket", [7, 10**6])
def test_each_query_has_the_sorted_union_of_its_answers_in_all_sets(mode, end, bucket, monkeypatch):
    monkeypatch.setattr("raykg.kernels.answers._ROWS_PER_BUCKET", bucket)
    triples = random_triples(2000, n_entity=30)
    sets = [partitioned(part, mode=mode, n_entity=30) for part in (triples[:1200], triples[800:], triples[:0])]
    sharding = sets[0].sharding
    for shard in range(sharding.n_shard):
        expected = defaultdict(set)
        for triple in triples[sharding.entity_to_shard[triples[:, end]] == shard]:
            expected[sharding.entity_to_idx[triple[end]], triple[1]].add(triple[TAIL - end])
        answers = answers_on_shard(sets, shard, end)
        asked = np.random.default_rng(0).permutation([(e, r, e) for e in range(10) for r in range(7)] * 2)
        assert len(answers.keys) == len(expected)
        for (entity, relation, _), query in zip(asked, answers.find(query_keys_of(asked.astype(np.int32), end))):
            assert (query == NO_QUERY) == ((entity, relation) not in expected)
            if query != NO_QUERY:
                found = answers.values[answers.starts[query] : answers.starts[query + 1]]
                assert found.tolist() == sorted(expected[entity, relation])


def test_a_shard_without_triples_finds_nothing():
    empty = partitioned(np.zeros((0, 3), int))
    answers = answers_on_shard([empty], 0, HEAD)
    assert answers.find(np.array([0, 7])).tolist() == [NO_QUERY, NO_QUERY]


@pytest.mark.parametrize("largest", [9, 2**15, 2**31 - 1])
def test_ids_of_any_size_are_grouped_found_and_counted(largest):
    rng = np.random.default_rng(0)
    entities, contexts, values = rng.choice([0, 1, largest // 2, largest], (3, 200))
    keys = entities << 32 | rng.integers(2, size=200) << 31 | contexts
    answers, distinct = Answers.of(keys, values.astype(np.int32)), sorted(set(keys))
    assert answers.keys.tolist() == distinct
    lists = np.split(answers.values, answers.starts[1:-1])
    assert [each.tolist() for each in lists] == [sorted(set(values[keys == key])) for key in distinct]
    firsts = [REPEATED if key in keys[:row] else distinct.index(key) for row, key in enumerate(keys)]
    assert answers.find(keys, only_first=True).tolist() == firsts
    assert count_repeats(keys).tolist() == [(keys == key).sum() for key in keys]
