"""Stores with a time, features and false triples.

`version-3` is never written again. It holds `FIXTURE_WITH_FEATURES`, in 2 shards with seed 0.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import random_triples
from stores import FIXTURE_WITH_FEATURES, assert_holds, assert_reads_alike, write_rows

FIXTURE = Path(__file__).with_name("version-3")


def test_it_holds_what_was_written():
    assert json.loads((FIXTURE / "manifest.json").read_text())["version"] == 3
    store = raykg.open_store(FIXTURE)
    assert_holds(store, FIXTURE_WITH_FEATURES, n_shard=2, seed=0)
    assert_reads_alike(store, FIXTURE_WITH_FEATURES)
    assert isinstance(store.features["x"], np.memmap)


def test_its_features_serve_a_later_graph():
    later = raykg.KGDataset.read(
        [("new", "near", "entité 1")], vocabulary=raykg.open_store(FIXTURE), missing_features=0
    )
    np.testing.assert_array_equal(later.features["x"][:9], FIXTURE_WITH_FEATURES.features["x"], strict=True)
    assert not later.features["x"][9].any()


def test_an_altered_feature_is_found(tmp_path):
    store = raykg.open_store(shutil.copytree(FIXTURE, tmp_path / "store"))
    (file,) = tmp_path.glob("store/*/feature_0.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    for read in (store.verify, lambda: store.features):
        with pytest.raises(ValueError, match=r"feature_0\.npy' is damaged"):
            read()


@pytest.mark.usefixtures("cluster", "small_tasks")
def test_prepare_joins_them_as_read_does(tmp_path):
    true, false = ([(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(200, n, 3, n)] for n in (50, 60))
    write_rows(tmp_path / "raw" / "train.tsv", true)
    write_rows(tmp_path / "raw" / "train_negatives.tsv", false)
    for part in range(2):
        rows = [(f"e{n}", str(n), str(-n)) for n in range(54 - part, 3, -2)]
        write_rows(tmp_path / "x" / f"{part}.tsv", rows)
    old = raykg.KGDataset.read([("e1", "r0", "old")], features={"x": {"e1": [0.5, 0.5], "old": [7, 7]}})
    options = {"features": {"x": tmp_path / "x"}, "missing_features": 0, "keep_isolated": True, "vocabulary": old}
    expected = raykg.KGDataset.read(tmp_path / "raw", **options)
    labels = ["e1", "old", "e2", "e54"]
    assert expected.features["x"][expected.entity_dict.ids(labels)].tolist() == [[0.5, 0.5], [7, 7], [0, 0], [54, -54]]
    with pytest.warns(UserWarning, match=f"skipped {expected.skipped_false_triples} of the false triples"):
        assert_reads_alike(raykg.prepare(tmp_path / "raw", tmp_path / "store", 2, **options), expected)
