"""`predict`, against sorting all entities."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from evaluation.plain_ranks import TableModel, known_facts, small_graph
from raykg.evaluation import prediction

GRAPH = small_graph(labelled=True)
MODEL = TableModel(GRAPH)
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@given(
    queries=st.lists(st.tuples(st.integers(0, 11), st.integers(0, 2), st.integers(-1, 2)), max_size=6),
    side=st.sampled_from(["tail", "head"]),
    k=st.integers(1, 14),
    sizes=st.fixed_dictionaries({"batch_size": st.integers(1, 7), "chunk_size": st.integers(1, 13)}),
    filter=st.sampled_from(["all", "valid", None]),
    match=st.sampled_from([(), ["day"]]),
    candidates=st.sampled_from(["all", "type"]) | st.lists(st.integers(0, 11), min_size=1),
    mode=st.sampled_from(["plain", "inverse", "pairwise"]),
    overall=st.booleans(),
)
def test_answers_equal_the_plain_ones(device, queries, side, k, sizes, filter, match, candidates, mode, overall):
    graph, inverse = small_graph(n_entity=12, n_triple=20), mode == "inverse"
    model, known, expected = TableModel(graph, device=device), known_facts(graph, filter, match), []
    for entity, relation, day in queries:
        scores, rows = model.row(side, entity, relation, inverse), []
        listed = range(12) if isinstance(candidates, str) else set(candidates)
        if candidates == "type":
            types = {
                graph.entity_types[t if side == "tail" else h] for h, r, t in graph.triples["train"] if r == relation
            }
            listed = [each for each in listed if graph.entity_types[each] in types]
        for answer in sorted(listed, key=lambda e: (-scores[e], e)):
            triple = (entity, relation, answer) if side == "tail" else (answer, relation, entity)
            if (*triple, *[day] * len(match)) not in known:
                rows.append((*triple, scores[answer], len(rows) + 1, day))
        expected += rows[:k]
    if overall:
        expected = [
            (*row[:4], rank, row[5]) for rank, row in enumerate(sorted(expected, key=lambda row: -row[3])[:k], 1)
        ]

    entities, relations, days = np.array(queries, int).reshape(-1, 3).T
    asked = {"head" if side == "tail" else "tail": entities, "relation": relations, "extra": {"day": days}}
    options = {"filter": filter, "match": match, "candidates": candidates, "inverse": inverse, "device": device}
    score = model.pairwise if mode == "pairwise" else model
    table = raykg.predict(score, graph, k=k, overall=overall, pairwise=mode == "pairwise", **asked, **options, **sizes)
    assert table.column_names == ["head", "relation", "tail", "score", "rank", "day"]
    assert [tuple(row.values()) for row in table.to_pylist()] == expected


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series, pa.array])
def test_labels_go_in_and_come_out(container):
    by_id = raykg.predict(MODEL, small_graph(), tail=torch.tensor([4, 2]), relation=1, k=3).to_pydict()
    table = raykg.predict(MODEL, GRAPH, tail=container(["entity 4", "entity 2"]), relation="relation 1", k=3)
    assert table.to_pydict() == {
        **by_id,
        "head": [f"entity {head}" for head in by_id["head"]],
        "relation": 6 * ["relation 1"],
        "tail": 3 * ["entity 4"] + 3 * ["entity 2"],
    }


@pytest.mark.parametrize("kind", [str, datetime.date.fromisoformat])
def test_extra_values_are_given_as_the_input_had_them(kind):
    days = [kind("2014-01-02"), kind("2014-01-01")]
    extra = {"train": {"time": days, "score": [0.5, 1.0]}}
    graph = raykg.KGDataset(3, 1, {"train": [[0, 0, 1], [0, 0, 2]]}, extra=extra)

    def score(queries, candidates):
        assert (queries.time.tolist(), queries["score"].tolist()) == ([1, 0], [2.0, 2.0])
        return candidates.float().expand(2, -1)

    table = raykg.predict(score, graph, head=0, relation=0, extra={"time": days, "score": 2}, match=["time"], k=1)
    assert table.select(["tail", "time", "score", "query_score"]).to_pydict() == {
        "tail": [2, 1],
        "time": days,
        "score": [2, 1],
        "query_score": [2, 2],
    }


@pytest.mark.parametrize("value", ["2014-01-01", datetime.date(2014, 1, 1), 0.5])
def test_a_missing_value_can_be_asked_for_and_matches_a_missing_one(value):
    graph = raykg.KGDataset(3, 1, {"train": [[0, 0, 1], [0, 0, 2]]}, extra={"train": {"time": [value, None]}})
    asked = {"head": 0, "relation": 0, "extra": {"time": [None, value]}, "match": ["time"], "k": 1}
    table = raykg.predict(lambda queries, candidates: candidates.float().expand(2, -1), graph, **asked)
    assert table["tail"].to_pylist() == [1, 2]
    assert table["time"].is_null(nan_is_null=True).to_pylist() == [True, False]


@pytest.mark.parametrize("k", [3, 700, 10**9])
def test_the_sorting_grows_with_the_entities_and_not_with_their_square(monkeypatch, k):
    n, n_sorted, lexsort = 5000, [], np.lexsort
    graph, scores = raykg.KGDataset(n, 1, {"train": [[0, 0, 1]]}), torch.randperm(n).float()
    monkeypatch.setattr(np, "lexsort", lambda keys: n_sorted.append(len(keys[0])) or lexsort(keys))
    table = raykg.predict(lambda _, ids: scores[ids][None], graph, head=0, relation=0, k=k, chunk_size=50, filter=None)
    assert table["tail"].to_pylist() == scores.argsort(descending=True)[:k].tolist()
    assert 0 < sum(n_sorted) <= 2 * n


@pytest.mark.parametrize("overall", [False, True])
@pytest.mark.parametrize("k", [1, 7, 600])
def test_the_search_that_other_devices_use_gives_the_same_answers(monkeypatch, k, overall):
    rng = np.random.default_rng(k)
    graph = raykg.KGDataset(1000, 1, {"train": rng.integers([4, 1, 1000], size=(900, 3))})
    scores = torch.from_numpy(rng.choice([-np.inf, *range(200), np.inf], (4, 1000)))
    asked = {"head": range(4), "relation": 0, "k": k, "overall": overall, "chunk_size": 400}
    on_cpu = raykg.predict(lambda queries, ids: scores[queries.entity][:, ids], graph, **asked)
    monkeypatch.setattr(prediction, "best_on_cpu", prediction.best_in_torch)
    assert raykg.predict(lambda queries, ids: scores[queries.entity][:, ids], graph, **asked) == on_cpu


@pytest.mark.parametrize("overall", [False, True])
@pytest.mark.parametrize("search", [prediction.best_on_cpu, prediction.best_in_torch])
def test_nan_in_any_chunk_names_its_query(monkeypatch, search, overall):
    monkeypatch.setattr(prediction, "best_on_cpu", search)

    def score(queries, candidates):
        return MODEL(queries, candidates).masked_fill((queries.entity[:, None] == 5) & (candidates == 0), torch.nan)

    with pytest.raises(ValueError, match=r"NaN for the query \('entity 5', 'relation 0', \?\)"):
        raykg.predict(score, GRAPH, head=["entity 1", "entity 5"], relation="relation 0", chunk_size=4, overall=overall)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"head": "entty 12"}, ValueError, "head: 'entty 12' is not .* Did you mean 'entity 12'"),
        ({"relation": "Relation 2"}, ValueError, "relation: .* Did you mean 'relation 2'"),
        ({"head": None}, ValueError, "either head"),
        ({"tail": "entity 1"}, ValueError, "either head"),
        ({"head": 3}, TypeError, r"not 3; graph.entity_dict\[ids\]"),
        ({"head": {"entity 1"}}, TypeError, "not a set"),
        ({"head": 2 * ["entity 1"], "relation": 3 * ["relation 0"]}, ValueError, "{'head': 2, 'relation': 3}"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"match": ["day"]}, ValueError, "need a value for it"),
        ({"extra": ["day"]}, TypeError, "extra must be a dict"),
        ({"extra": {"time": 1}}, ValueError, "extra names 'time'"),
        ({"extra": {"day": 0.5}}, ValueError, "0.5, which int64 cannot hold"),
        ({"extra": {"day": "1"}}, TypeError, "must be a number"),
        ({"candidates": "given"}, ValueError, "predict has none"),
        ({"candidates": "d"}, ValueError, "must be one of 'all', 'type', 'given', 'a', 'b', 'c'"),
        ({"candidates": {"head": "a"}}, ValueError, "nothing for 'tail'"),
        ({"candidates": ["entty 3"]}, ValueError, "candidates: 'entty 3' is not"),
        ({"top": 3}, TypeError, "keyword argument 'top'"),
    ],
)
def test_a_bad_argument_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        raykg.predict(MODEL, GRAPH, **{"head": "entity 0", "relation": "relation 0", **options})


def test_a_graph_without_labels_takes_only_its_ids():
    with pytest.raises(TypeError, match="no labels"):
        raykg.predict(MODEL, small_graph(), head="3", relation=0)
    with pytest.raises(ValueError, match="relation holds 3"):
        raykg.predict(MODEL, small_graph(), head=3, relation=3)


def by_id(queries, candidates):
    return candidates.float().expand(len(queries.entity), -1)


def test_a_relation_is_asked_among_the_types_that_it_has_in_train():
    triples = {"train": [[0, 0, 2], [0, 1, 3], [2, 1, 4]], "test": [[0, 0, 5], [0, 2, 1]]}
    graph = raykg.KGDataset(6, 3, triples, type_offsets={"drug": 0, "disease": 2, "gene": 4})
    asked = {"candidates": "type", "filter": None, "inverse": False}
    assert raykg.predict(by_id, graph, head=1, relation=[1, 0], **asked)["tail"].to_pylist() == [5, 4, 3, 2, 3, 2]
    assert raykg.predict(by_id, graph, tail=1, relation=[1, 0], **asked)["head"].to_pylist() == [3, 2, 1, 0, 1, 0]
    assert raykg.predict(by_id, graph, head=0, relation=0, candidates={"tail": "gene"})["tail"].to_pylist() == [4]
    with pytest.raises(ValueError, match="train, which has no triple of 2"):
        raykg.predict(by_id, graph, head=0, relation=2, **asked)


@pytest.mark.parametrize("tomorrow", ["2014-01-03", datetime.date(2014, 1, 3), pd.Timestamp("2014-01-03"), 16073])
def test_a_graph_with_a_time_is_asked_about_any_date(tomorrow):
    graph = raykg.KGDataset(3, 1, {"train": [[0, 0, 1], [0, 0, 2]]}, time={"train": ["2014-01-01", "2014-01-02"]})
    asked = {"head": 0, "relation": 0, "k": 1}
    table = raykg.predict(lambda q, ids: q.time[:, None] + ids, graph, extra={"time": tomorrow}, **asked)
    assert table.select(["tail", "score", "time"]).to_pylist() == [
        {"tail": 2, "score": 16075, "time": datetime.date(2014, 1, 3)}
    ]
    assert raykg.predict(by_id, graph, extra={"time": "2 Jan 2014"}, **asked)["tail"].to_pylist() == [1]
    assert raykg.predict(by_id, graph, match=(), **asked)["tail"].to_pylist() == [0]
    with pytest.raises(ValueError, match="need a value for it"):
        raykg.predict(by_id, graph, **asked)
    with pytest.raises(ValueError, match="whole days"):
        raykg.predict(by_id, graph, extra={"time": "2014-01-03T12:00"}, **asked)


def test_the_index_follows_a_split_that_is_replaced_and_is_not_pickled():
    graph = raykg.KGDataset(3, 1, {"train": [[0, 0, 2]]})
    size = len(pickle.dumps(graph))
    assert raykg.predict(by_id, graph, head=0, relation=0)["tail"].to_pylist() == [1, 0]
    assert len(pickle.dumps(graph)) < size + 50
    graph.triples["train"] = np.array([[1, 0, 2], [0, 0, 1]], np.int32)
    assert raykg.predict(by_id, graph, head=0, relation=0)["tail"].to_pylist() == [2, 0]


@pytest.mark.parametrize(
    ("n_queries", "options", "widest"),
    [
        (1, {}, 16384),
        (128, {}, 8192),
        (4, {"batch_size": 4}, 4096),
        (1, {"chunk_size": 2048}, 2048),
    ],
)
def test_fewer_queries_get_larger_chunks(n_queries, options, widest):
    widths, graph = [], raykg.KGDataset(65536, 1, {"train": [[0, 0, 1]]})
    raykg.predict(
        lambda q, ids: widths.append(len(ids)) or by_id(q, -ids), graph, head=n_queries * [0], relation=0, **options
    )
    assert set(widths) == {widest}
