"""The metrics, on ranks that can be checked by hand."""

import json
import pickle

import numpy as np
import pytest

import raykg
from raykg.ids.labels import Labels

RANKS = {"tail": np.array([1, 2, 4.0]), "head": np.array([1.5, 10, 20])}
RELATIONS = np.array([2, 0, 2], np.int32)
RESULT = raykg.EvaluationResult(RANKS, RELATIONS, Labels(["007", "unused", "treats"]), "<test>")


def test_metrics():
    assert (RESULT.n_queries, RESULT["head"].n_queries) == (6, 3)
    assert RESULT.ranks.tolist() == [1, 2, 4, 1.5, 10, 20]
    assert RESULT["tail"].mrr == pytest.approx(1.75 / 3)
    assert RESULT.mean_rank == pytest.approx(38.5 / 6)
    assert [6 * RESULT.hits(k) for k in (1, 2, 10)] == pytest.approx([1, 3, 5])
    with pytest.raises(ValueError, match="k must be at least 1"):
        RESULT.hits(0)
    with pytest.raises(KeyError, match=r"\['tail'\], not 'head'"):
        RESULT["tail"]["head"]


def test_changing_the_ranks_leaves_the_result_alone():
    RESULT["tail"].ranks[:] = 0
    assert pickle.loads(pickle.dumps(RESULT))["tail"].ranks.tolist() == [1, 2, 4]


def test_by_relation():
    table = RESULT.by_relation().to_pydict()
    assert (table["relation"], table["n_queries"]) == (["007", "treats"], [2, 4])
    assert (table["mean_rank"], table["hits_at_3"]) == ([6, 26.5 / 4], [0.5, 0.5])
    assert RESULT["tail"].by_relation()["mrr"].to_pylist() == [0.5, 0.625]
    assert raykg.EvaluationResult(RANKS, RELATIONS, None, "").by_relation()["relation"].to_pylist() == [0, 2]


def test_the_dict_is_flat():
    flat = json.loads(json.dumps(RESULT.to_dict()))
    names = ["n_queries", "mrr", "mean_rank", "hits_at_1", "hits_at_3", "hits_at_10"]
    assert list(flat) == [prefix + name for prefix in ("", "tail/", "head/") for name in names]
    assert (flat["mrr"], flat["head/hits_at_10"]) == (RESULT.mrr, RESULT["head"].hits(10))


def test_it_prints_as_a_table():
    assert str(RESULT).splitlines() == [
        "<test>     MRR  Hits@1  Hits@3  Hits@10  Mean rank  Queries",
        "tail    0.5833  0.3333  0.6667   1.0000        2.3        3",
        "head    0.2722  0.0000  0.3333   0.6667       10.5        3",
        "both    0.4278  0.1667  0.5000   0.8333        6.4        6",
    ]
    assert RESULT["tail"]._repr_html_().count("<tr>") == 2
    assert "<th>&lt;test&gt;</th>" in RESULT._repr_html_()
