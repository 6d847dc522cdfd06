"""`evaluate` on some of a split: by relation, row, type and time, and with a model that scores single triples."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from evaluation.plain_ranks import TableModel, assert_plain_ranks, known_facts, plain_ranks, small_graph

GRAPH = small_graph(labelled=True, timed=True)
MODEL = TableModel(GRAPH)
TEST = GRAPH.triples["test"]
CANDIDATES = st.sampled_from(["all", "type", "given"]) | st.lists(st.integers(0, 22), min_size=1)


@given(
    rows=st.none() | st.lists(st.integers(0, 29), min_size=1),
    candidates=st.fixed_dictionaries({"head": CANDIDATES, "tail": CANDIDATES}),
    flags=st.fixed_dictionaries({"pairwise": st.booleans(), "by_time": st.booleans()}),
    sizes=st.fixed_dictionaries({"batch_size": st.integers(4, 14), "chunk_size": st.integers(3, 30)}),
    one_relation=st.booleans(),
)
def test_ranks_equal_the_plain_ones(rows, candidates, flags, sizes, one_relation):
    chosen = list(range(30)) if rows is None else rows
    relation = int(TEST[chosen[0], 1])
    chosen = [row for row in chosen if not one_relation or TEST[row, 1] == relation]
    options = {"rows": rows, "relations": [relation] if one_relation else None, "candidates": candidates}
    result = raykg.evaluate(MODEL.pairwise if flags["pairwise"] else MODEL, GRAPH, **options, **flags, **sizes)
    for side in ("tail", "head"):
        expected = plain_ranks(MODEL, GRAPH, side, match=["time"], candidates=candidates[side])
        np.testing.assert_array_equal(result[side].ranks, expected[chosen])


@pytest.mark.parametrize("relations", ["relation 1", 1, ["relation 1"], {1}, np.array([1]), ["relation 1", 1]])
def test_relations_are_given_by_label_or_id(relations):
    table = raykg.evaluate(MODEL, GRAPH, relations=relations).by_relation()
    assert table.to_pylist() == raykg.evaluate(MODEL, GRAPH).by_relation().to_pylist()[1:2]


@pytest.mark.parametrize("container", [list, set, np.array, pd.Series, pa.array])
def test_candidates_are_given_by_label_or_by_the_name_of_a_type(container):
    ids = [each for each in range(23) if GRAPH.entity_types[each] == 1]
    assert GRAPH.entities_of("b").tolist() == ids
    result = raykg.evaluate(MODEL, GRAPH, candidates={"head": "b", "tail": container(GRAPH.entity_dict[ids])})
    assert_plain_ranks(result, MODEL, GRAPH, candidates=ids, match=["time"])


def test_a_type_is_refused_for_the_end_that_never_has_it():
    rows = [[drug, 0, 20 + drug] for drug in range(20)]
    graph = raykg.KGDataset(41, 1, {"test": rows}, type_offsets={"drug": 0, "disease": 20, "all": 40})
    with pytest.raises(ValueError, match="heads would be ranked among tails"):
        raykg.Evaluator(graph, candidates="disease")
    with pytest.raises(ValueError, match="no true tail is of the type"):
        raykg.Evaluator(graph, candidates={"head": "disease", "tail": "drug"})

    def ranks(candidates):
        def zeros(queries, ids):
            return torch.zeros(len(queries.entity), len(ids))

        return set(raykg.evaluate(zeros, graph, candidates=candidates, inverse=True, ties="pessimistic").ranks)

    assert (ranks({"head": "drug", "tail": "disease"}), ranks("all")) == ({20}, {41})


def test_by_time_ends_both_sides_of_a_time_before_the_next():
    calls = []

    def score(queries, candidates):
        (time,) = set(queries.time.tolist())
        calls.append((time, queries.side))
        return MODEL(queries, candidates)

    assert_plain_ranks(raykg.evaluate(score, GRAPH, by_time=True, batch_size=4, match=()), MODEL, GRAPH)
    assert list(dict.fromkeys(calls)) == [(time, side) for time in (0, 10, 20) for side in ("tail", "head")]
    assert [time for time, _ in calls] == sorted(time for time, _ in calls)


def test_a_pairwise_model_is_asked_for_each_answer_and_rival_once():
    asked, known, out = Counter(), known_facts(GRAPH, "all", ["time"]), torch.empty(7, dtype=torch.float64)

    def score(triples):
        assert list(triples) == ["head", "relation", "tail", "day", "weight", "time"]
        assert 0 < len(triples.head) <= 7
        asked.update(zip(*(triples[name].tolist() for name in ("head", "relation", "tail", "time"))))
        return out[: len(triples.head)].copy_(MODEL.pairwise(triples))

    result = raykg.evaluate(score, GRAPH, sides=["head"], pairwise=True, inverse=True, batch_size=7, chunk_size=5)
    np.testing.assert_array_equal(result.ranks, plain_ranks(MODEL, GRAPH, "head", match=["time"]))
    rows = zip(*TEST.T.tolist(), GRAPH.extra["test"]["time"].tolist())
    assert asked == Counter((e, *rest) for h, *rest in rows for e in range(23) if e == h or (e, *rest) not in known)


def test_a_bad_pairwise_result_names_its_triple_and_its_row_in_the_split():
    head, relation, tail = TEST[17]
    with pytest.raises(ValueError, match=rf"\('entity {head}', 'relation {relation}', 'entity {tail}'\), in row 17"):
        raykg.evaluate(lambda triples: triples.head * torch.nan, GRAPH, rows=[17], pairwise=True)
    with pytest.raises(ValueError, match=r"shape \[256\], one for each triple, but it returned \[256, 1\]"):
        raykg.evaluate(lambda triples: triples.head[:, None], GRAPH, pairwise=True)


def ragged_graph():
    triples = {"train": [[0, 0, 1]], "test": [[0, 0, 1], [1, 0, 2], [3, 0, 4], [2, 0, 0]]}
    given = {"test": [[4, 2, 0], [], [1], [-1, 3]]}
    return raykg.KGDataset(5, 1, triples, entity_dict=list("abcde"), relation_dict=["r"], neg_tails=given)


def test_padding_survives_saving_and_new_ids(tmp_path):
    ragged_graph().save(tmp_path / "saved")
    old = raykg.KGDataset(5, 1, {"train": [[0, 0, 1]]}, entity_dict=list("edcba"), relation_dict=["r"])
    given = raykg.KGDataset.read(tmp_path / "saved", vocabulary=old).neg_tails["test"]
    assert given.tolist() == [[0, 2, 4], [-1, -1, -1], [3, -1, -1], [-1, 1, -1]]


def test_a_sharded_sampler_serves_no_padding():
    sharding = raykg.Sharding.create(5, 2, 0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(ragged_graph(), "test", sharding)
    sampler = raykg.TripleBasedShardedNegativeSampler(None, triples.neg_tails, sharding, "t", 0)
    for row, ids in enumerate(triples.neg_tails):
        drawn = sampler(np.full((1, 2, 2, 1), row))
        local, usable = drawn["negative_entities"][0, :, 0, 0], drawn["negative_mask"][0, 0, 0]
        served = np.take_along_axis(sharding.shard_and_idx_to_entity, local, 1)[usable].tolist()
        assert sorted(served) == sorted(ids[ids != -1])


def test_a_collapsed_pairwise_model_gains_nothing_from_the_rounding_of_short_calls():
    def score(triples):
        return torch.full(triples.head.shape, 1 + 1e-6 * (len(triples.head) < 64))

    assert raykg.evaluate(score, GRAPH, pairwise=True, batch_size=64, filter=None).hits(10) < 0.05


@pytest.mark.usefixtures("cluster")
def test_a_store_answers_as_its_dataset(tmp_path, monkeypatch):
    parts = {"neg_tails": GRAPH.neg_tails, "type_offsets": {"a": 0, "b": 9}, "false_triples": {"test": TEST[:, ::-1]}}
    time = {split: columns["time"] for split, columns in GRAPH.extra.items()}
    graph = raykg.KGDataset(GRAPH.n_entity, GRAPH.n_relation_type, GRAPH.triples, time=time, **parts)
    store = raykg.prepare(graph, tmp_path / "store", 2)

    def answers(graph):
        ranks = raykg.evaluate(MODEL, graph, candidates={"tail": "given", "head": "a"}, by_time=True, relations=0).ranks
        facts = raykg.predict(MODEL, graph, tail=range(23), relation=0, extra={"time": 10}, candidates="type", k=23)
        return ranks.tolist(), facts.to_pylist(), raykg.classify(MODEL.pairwise, graph, thresholds="test").to_dict()

    assert answers(store) == answers(graph)
    monkeypatch.setattr("raykg.evaluation.known._LARGEST_INDEXED_STORE", 0)
    assert answers(store) == answers(graph)

    triples = store.triples("test")
    negatives = raykg.TripleBasedShardedNegativeSampler(None, triples.neg_tails, store.sharding, "t", 0)
    with raykg.Loader(raykg.RigidShardedBatchSampler(triples, negatives, 4, 1, 0), num_actors=0) as loader:
        masks = [batch.negative_mask.flatten(0, 2)[batch.triple_mask.flatten()] for batch in loader]
    assert torch.cat(masks).sum() == (graph.neg_tails["test"] != -1).sum()
