"""Stores with extra columns hold what `KGDataset.read` gives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raykg
from helpers import random_triples
from stores import assert_reads_alike, grown_dataset, write_rows

pytestmark = pytest.mark.usefixtures("cluster")

COLUMNS = {"note": 3, "late float": 4, "year": 5}


@pytest.mark.usefixtures("small_tasks")
def test_files_with_columns_are_prepared_as_they_are_read(tmp_path):
    # The last row decides the second column's type, and the first chunks have no value in the first column.
    rows = [
        (f"e{h}", f"r{r}", f"e{t}", f"note {h * 9 + t}" * (row > 120), str(t % 2), str(2000 + row % 2))
        for row, (h, r, t) in enumerate(random_triples(300, 9, 2))
    ]
    file = write_rows(tmp_path / "g.tsv", [*rows, ("e0", "r0", "e0", "", "0.5", "1999")])
    options = {"extra": COLUMNS, "drop_duplicates": True, "split": (0.6, 0.2, 0.2), "seed": 3}
    store, dataset = raykg.prepare(file, tmp_path / "store", 2, **options), raykg.KGDataset.read(file, **options)
    assert_reads_alike(store, dataset)
    assert list(map(str, store.extra_dtypes.values())) == ["int32", "float64", "int64"]
    assert store.n_duplicates_removed == 301 - sum(dataset.splits.values()) > 0
    assert repr(store).endswith("extra ['note', 'late float', 'year']>")


def test_typed_columns_may_differ_between_files_or_have_no_values(tmp_path):
    (tmp_path / "g/train").mkdir(parents=True)
    for number, (size, unit) in enumerate([(pa.int32(), "ms"), (pa.float32(), "us")]):
        columns = {"size": pa.array([number, 7], size), "at": pa.array([5000, None], pa.timestamp(unit, "UTC"))}
        columns.update(never=pa.nulls(2, pa.date32()), took=pa.array([3, -number], pa.duration("ms")))
        table = pa.table({"head": ["a", "b"], "relation": ["r", "r"], "tail": ["b", "c"], **columns})
        pq.write_table(table, tmp_path / f"g/train/{number}.parquet")
    store = raykg.prepare(tmp_path / "g", tmp_path / "store", 2, extra=list(columns))
    assert_reads_alike(store, raykg.KGDataset.read(tmp_path / "g", extra=list(columns)))
    assert store.read_column("train", "at").tolist() == [1, -1, 0, -1]


@pytest.mark.usefixtures("small_tasks")
def test_dates_and_missing_numbers_are_prepared_as_they_are_read(tmp_path):
    # Only the last row says that the month comes first.
    rows = [(*"arb", f"{row % 12 + 1}/{row % 11 + 1}/2014", f"{row / 7}".replace(".", ",")) for row in range(200)]
    file = write_rows(tmp_path / "g.tsv", [*rows, (*"arb", "NULL", "NA"), (*"arb", "12/31/2013", "1")])
    days = {"extra": {"train": {"day": [0]}}, "extra_dict": {"day": ["2 Feb 2014", "NULL", "1 Jan 2014 12:00"]}}
    old = raykg.KGDataset(2, 1, {"train": [[0, 0, 1]]}, None, ["a", "b"], ["r"], **days)
    options = {"extra": {"day": 3, "weight": 4}, "decimal": ",", "vocabulary": old}
    store = raykg.prepare(file, tmp_path / "store", 2, **options)
    assert_reads_alike(store, raykg.KGDataset.read(file, **options))
    assert store.read_column("train", "day")[[0, 1, -2, -1]].tolist() == [4, 0, -1, 3]


@pytest.mark.usefixtures("small_tasks")
def test_numbers_that_would_merge_are_found_in_different_chunks(tmp_path):
    values = ["1700000000.000000001", *["0.5"] * 300, "1700000000.000000002"]
    file = write_rows(tmp_path / "g.tsv", [(*"arb", value) for value in values])
    with pytest.raises(ValueError, match="float64 cannot tell apart"):
        raykg.prepare(file, tmp_path / "store", 2, extra={"x": 3})


def test_columns_beside_ids(tmp_path):
    rows = np.column_stack([random_triples(50, 9, 2), np.arange(50)])
    store = raykg.prepare(rows, tmp_path, 2, extra={"row": 3})
    assert_reads_alike(store, raykg.KGDataset.read(rows, extra={"row": 3}))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_dataset_in_memory_or_saved_keeps_everything(tmp_path, is_saved, monkeypatch):
    monkeypatch.setattr("raykg.graph.saved.ROWS_IN_A_GROUP", 250)
    dataset = grown_dataset()
    dataset.save(tmp_path / "saved")
    store = raykg.prepare(tmp_path / "saved" if is_saved else dataset, tmp_path / "store", 2)
    assert_reads_alike(store, dataset)
    assert store.count_duplicates("train") == dataset.count_duplicates("train") == 5


def test_a_bad_column_is_refused_and_leaves_nothing(tmp_path):
    table = pa.table({"head": ["a", "b"], "relation": ["r", "r"], "tail": ["b", "c"], "n": [True, None]})
    with pytest.raises(ValueError, match="cannot be called 'negative'"):
        raykg.prepare(table, tmp_path, 2, extra={"negative": "n"})
    with pytest.raises(ValueError, match="'n' has 1 missing values"):
        raykg.prepare(table, tmp_path, 2, extra=["n"])
    assert not list(tmp_path.iterdir())


def test_a_store_without_columns_is_still_version_1(store_path):
    manifest = json.loads((store_path / "manifest.json").read_text())
    assert (manifest["version"], "extra" in manifest) == (1, False)
