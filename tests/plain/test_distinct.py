"""A batch's distinct entities, and their features."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg
from helpers import assert_same_steps, one_epoch
from raykg.negatives import InBatch, Uniform
from whole_graphs import loader, skewed_graph

NAMES = ["head", "tail", "negative", "shared_negative", "group_negative"]


@given(st.sampled_from([1, 2, 2048, 2049, 2**22 + 1, 2**31 - 1]), st.sampled_from([torch.int32, torch.int64]))
def test_n_id_has_each_entity_once_and_the_indices_point_into_it(n_entity, dtype):
    triples = np.random.default_rng(0).choice([0, n_entity // 2, n_entity - 1], (50, 3)) * [1, 0, 1]
    graph = raykg.KGDataset(n_entity, 1, {"train": triples})
    negatives = [Uniform(9), InBatch() if n_entity < 3000 else Uniform(3, shared=True), Uniform(4, group=4)]
    expected = one_epoch(loader(graph, negatives=negatives, dtype=dtype))
    for batch in expected:
        batch["n_id"] = np.unique(np.concatenate([batch[name].ravel() for name in NAMES]))
        for name in NAMES:
            batch[f"{name}_index"] = np.searchsorted(batch["n_id"], batch[name]).astype(batch[name].dtype)
    assert_same_steps(one_epoch(loader(graph, negatives=negatives, dtype=dtype, distinct=True)), expected)


def with_features():
    graph, rng = skewed_graph(), np.random.default_rng(0)
    features = {"x": rng.random((60, 2, 5000), np.float32), "flag": rng.random(60) < 0.5}
    return raykg.KGDataset(60, 4, graph.triples, features=features), features


@pytest.mark.parametrize("settings", [{}, {"neighbors": [2]}, {"neighbors": [1], "pad_to": (61, 100)}])
def test_features_have_a_row_for_each_of_n_id(settings):
    graph, features = with_features()
    expected = one_epoch(loader(graph, "valid", negatives=2, distinct=True, **settings))
    expected = [{**batch, **{name: values[batch["n_id"]] for name, values in features.items()}} for batch in expected]
    assert_same_steps(one_epoch(loader(graph, "valid", negatives=2, features=["x", "flag"], **settings)), expected)


@pytest.mark.parametrize("num_actors", [0, 1])
def test_a_stores_features_are_mapped_where_they_are_needed(cluster, num_actors, tmp_path):
    graph, features = with_features()
    store = raykg.prepare(graph, tmp_path / "store", 2)
    with loader(store, "valid", features=["x"], num_actors=num_actors) as served:
        assert_same_steps(one_epoch(served), one_epoch(loader(graph, "valid", features=["x"])))
        assert len(pickle.dumps(served)) < features["x"].nbytes / 10


def test_features_must_be_the_graphs():
    with pytest.raises(ValueError, match="no features"):
        loader(skewed_graph(), features=["x"])
    with pytest.raises(ValueError, match="'x', 'flag'"):
        loader(with_features()[0], features=["y"])
    with pytest.raises(TypeError, match="list"):
        loader(with_features()[0], features="x")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("group_negative", {"distinct": True}),
        ("group_negative", {"neighbors": [2]}),
        ("group_negative_log_prob", {"negatives": Uniform(3, group=2)}),
    ],
)
def test_a_column_with_the_name_of_a_field_that_the_loader_lacks_is_only_a_column(name, options):
    triples, column = {"train": [[0, 0, 1], [1, 0, 2]]}, [7, 8]
    batch, expected = (
        next(iter(raykg.TripleLoader(graph, batch_size=2, shuffle=False, num_actors=0, **options)))
        for graph in (raykg.KGDataset(9, 1, triples, extra={"train": {name: column}}), raykg.KGDataset(9, 1, triples))
    )
    assert {key: values.tolist() for key, values in batch.items()} == {
        name: column,
        **{key: values.tolist() for key, values in expected.items()},
    }
