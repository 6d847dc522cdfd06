"""A dataset and any store of it read alike."""

from pathlib import Path

import numpy as np
import pytest

import raykg
from raykg.store.store import open_graph
from stores import assert_reads_alike, write_rows


def test_a_store_reads_as_its_dataset(store, dataset, monkeypatch):
    monkeypatch.setattr("raykg.store.store.TRIPLES_AT_A_TIME", 37)  # so that chunks end inside blocks
    monkeypatch.setattr("raykg.graph.dataset.TRIPLES_AT_A_TIME", 37)
    assert_reads_alike(store, dataset)
    assert dataset.entity_types.tolist() == [0] * 2 + [1] * 28 + [2] * 31
    assert dataset.type_dict == ["b", "a", "c"]


@pytest.mark.parametrize("kind", [pytest.param("store", marks=pytest.mark.ray), "dataset"])
def test_unknown_names_are_refused(kind, request):
    graph = request.getfixturevalue(kind)
    for read in (graph.read_triples, graph.iter_triples, lambda split: graph.read_candidates(split, "head")):
        with pytest.raises(ValueError, match=r"split must be one of 'train'.* not 'dev'"):
            read("dev")
    with pytest.raises(ValueError, match="side must be one of 'head', 'tail'"):
        graph.read_candidates("test", "h")
    with pytest.raises(ValueError, match="'when'"):
        graph.read_column("train", "when")
    with pytest.raises(TypeError, match=r"such as \['time'\]"):
        graph.iter_triples("train", "time")


def test_a_graph_is_a_dataset_a_store_or_a_path(dataset, tmp_path):
    store = open_graph(Path(__file__).with_name("version-1"))
    assert isinstance(store, raykg.Store)
    assert open_graph(store) is store
    assert open_graph(dataset) is dataset
    path = write_rows(tmp_path / "g.tsv", [("a", "r", "b")])
    assert open_graph(str(path)).entity_dict == open_graph({"train": path}).entity_dict == ["a", "b"]
    with pytest.raises(TypeError, match=r"graph must be a KGDataset.* not ndarray. KGDataset.read"):
        open_graph(np.zeros((1, 3), int))
