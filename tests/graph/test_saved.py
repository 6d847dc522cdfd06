"""`KGDataset.save`, and reading what it wrote. `saved-1` and `saved-2` are those versions, never written again."""

import datetime
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raykg import KGDataset
from stores import FIXTURE_WITH_COLUMNS, FIXTURE_WITH_FEATURES, assert_reads_alike, grown_dataset, rich_dataset

DATASETS = {
    "ranges": rich_dataset,
    "columns": grown_dataset,
    "only ids": lambda: KGDataset(9, 2, {"../Odd name": [[0, 1, 2]], "TRAIN": [[3, 0, 3]], "train": [[1, 1, 1]]}),
    "numbers as labels": lambda: KGDataset.read(np.array([["007", "r", "7"], ["7.0", "r", "7e0"]])),
    "seconds": lambda: KGDataset(1, 1, {"train": [[0, 0, 0]]}, extra={"train": {"t": pa.array([7], "timestamp[s]")}}),
    "no values": lambda: KGDataset(1, 1, {"train": [[0, 0, 0]]}, extra={"train": {"t": pa.nulls(1, pa.date32())}}),
}


@pytest.fixture
def folder(tmp_path):
    grown_dataset().save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("name", DATASETS)
def test_a_saved_dataset_is_the_same(name, tmp_path):
    DATASETS[name]().save(tmp_path / "saved")
    assert_reads_alike(KGDataset.read(tmp_path / "saved"), DATASETS[name]())
    assert list(tmp_path.iterdir()) == [tmp_path / "saved"]


def test_version_2_opens():
    assert_reads_alike(KGDataset.read(Path(__file__).with_name("saved-2")), FIXTURE_WITH_FEATURES)


@pytest.mark.parametrize(("dataset", "version"), [(FIXTURE_WITH_COLUMNS, 1), (FIXTURE_WITH_FEATURES, 2)])
def test_it_has_the_oldest_version_that_can_hold_it(tmp_path, monkeypatch, dataset, version):
    monkeypatch.setattr("raykg.graph.saved.FEATURE_BYTES_IN_A_GROUP", 20)
    dataset.save(tmp_path)
    assert json.loads((tmp_path / "raykg-dataset.json").read_text())["version"] == version
    assert_reads_alike(KGDataset.read(tmp_path), dataset)


def test_version_1_opens():
    assert_reads_alike(KGDataset.read(Path(__file__).with_name("saved-1")), FIXTURE_WITH_COLUMNS)


def test_the_rows_of_a_random_split_are_kept(tmp_path):
    dataset = KGDataset.read(rich_dataset().triples["train"], split=(0.6, 0.2, 0.2))
    dataset.save(tmp_path)
    np.testing.assert_equal(KGDataset.read(tmp_path).original_triple_ids, dataset.original_triple_ids)


def test_the_files_are_plain_parquet(folder):
    table = pq.read_table(folder / "train.parquet")
    assert table.column_names == ["head", "relation", "tail", "day", "source/é", "weight", "count", "is_true"]
    assert pq.read_table(folder / "extra_0-labels.parquet")["label"][0].as_py() == datetime.date(2014, 1, 2)


def test_other_files_are_left_alone(folder):
    for taken in (folder, folder.parent):
        with pytest.raises(FileExistsError, match="is not empty"):
            rich_dataset().save(taken)
    assert_reads_alike(KGDataset.read(folder), grown_dataset())


def test_an_interrupted_save_is_never_read_and_leaves_nothing(tmp_path, monkeypatch):
    write = pq.write_table

    def interrupt(table, *arguments, **options):
        if "neg_heads" in table.column_names:
            with pytest.raises(ValueError, match="saving has not finished"):
                KGDataset.read(tmp_path / "saved")
            raise KeyboardInterrupt
        write(table, *arguments, **options)

    monkeypatch.setattr(pq, "write_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rich_dataset().save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_the_leftovers_of_a_killed_save_are_replaced(folder):
    (folder / "raykg-dataset.json").write_text('{"format": "raykg-dataset", "version": 1, "finished": false}')
    rich_dataset().save(folder)
    assert_reads_alike(KGDataset.read(folder), rich_dataset())
    assert not (folder / "entity-types.parquet").exists()


@pytest.mark.parametrize("name", ["train.parquet", "entity-labels.parquet", "test.neg_tails.parquet"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:60] + bytes([data[60] ^ 1]) + data[61:]])
def test_damage_names_the_file(folder, name, spoil):
    (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name}' is damaged"):
        KGDataset.read(folder)


def test_a_newer_version_and_reading_options_are_refused(folder):
    with pytest.raises(ValueError, match=r"columns= does not apply .* a saved dataset"):
        KGDataset.read(folder, columns=(2, 1, 0))
    index = folder / "raykg-dataset.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 3}))
    with pytest.raises(ValueError, match=r"version 3.*upgrade raykg"):
        KGDataset.read(folder)


def test_a_second_writer_is_refused_and_the_first_goes_on(tmp_path, monkeypatch):
    write = pq.write_table

    def save_another(*arguments, **options):
        monkeypatch.setattr(pq, "write_table", write)
        write(*arguments, **options)
        with pytest.raises(FileExistsError, match="another save is writing"):
            grown_dataset().save(tmp_path)

    monkeypatch.setattr("raykg.folders._LONGEST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(pq, "write_table", save_another)
    rich_dataset().save(tmp_path)
    assert_reads_alike(KGDataset.read(tmp_path), rich_dataset())
    assert not list(tmp_path.glob(".*"))


def test_a_writer_that_was_given_up_for_dead_leaves_its_successors_files(tmp_path, monkeypatch):
    write = pq.write_table

    def be_overtaken(*arguments, **options):
        monkeypatch.setattr(pq, "write_table", write)
        (claim,) = tmp_path.glob("saved/.*/running-*")
        os.utime(claim, (0, 0))
        grown_dataset().save(tmp_path / "saved")
        write(*arguments, **options)

    monkeypatch.setattr(pq, "write_table", be_overtaken)
    with pytest.raises(FileNotFoundError, match="cannot write"):
        rich_dataset().save(tmp_path / "saved")
    assert_reads_alike(KGDataset.read(tmp_path / "saved"), grown_dataset())
