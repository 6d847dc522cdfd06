"""From files to a store."""

import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import ray

import raykg
from helpers import random_triples
from raykg.folders import Folder
from raykg.store import prepare as preparing
from readers.formats.test_ogb import biokg
from stores import N_SHARD, SEED, assert_holds, assert_same_set, in_input_order, in_memory, write_rows

pytestmark = pytest.mark.usefixtures("cluster")

# Prefixes of each other, differences far from either end, and an order that only UTF-8 bytes give.
AWKWARD = [
    "a",
    "a b",
    "aa",
    "Z",
    "007",
    "7",
    "nan",
    "é",
    "\uffee",
    "🌍",
    *(f"{'x' * 30}{i}{'y' * 30}" for i in range(9)),
]
ENTITIES = AWKWARD + [f"e{i}" for i in range(300)]
THREE_SPLITS = dict.fromkeys(["train", "valid", "test"], np.array([[0, 0, 1]]))


def labelled(n_triple, seed=0):
    return [(ENTITIES[h], f"r{r}", ENTITIES[t]) for h, r, t in random_triples(n_triple, len(ENTITIES), 7, seed)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tiny(tmp_path):
    return write_rows(tmp_path / "tiny.tsv", labelled(30))


@pytest.mark.usefixtures("small_tasks")
def test_the_store_is_the_dataset_however_the_input_was_cut(tmp_path):
    train, test = labelled(700), [*labelled(30, 1), ("only in test", "new", "a")]
    write_rows(tmp_path / "whole/train.tsv", train)
    for number, (first, end) in enumerate([(0, 1), (1, 1), (1, 420), (420, 700)]):
        write_rows(tmp_path / f"parts/train/{number}.tsv", train[first:end])
    for name in ("whole", "parts"):
        write_rows(tmp_path / name / "valid.tsv", [])
        write_rows(tmp_path / name / "test.tsv", test)
        store = raykg.prepare(tmp_path / name, tmp_path / f"{name}-store", N_SHARD, seed=SEED)
        assert_holds(store, raykg.KGDataset.read(tmp_path / "whole"))
        assert len(store.vocabulary.spaces["entity"].parts) > 1


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("from_columns", [False, True])
def test_types_order_the_entities_as_in_memory(tmp_path, out, from_columns):
    kinds = {label: ["b", "a b", "a", "é"][place % 4] for place, label in enumerate(ENTITIES)}
    file = write_rows(tmp_path / "g.tsv", [(h, r, t, kinds[h], kinds[t]) for h, r, t in labelled(300)])
    types = {"type_columns": (3, 4)} if from_columns else {"entity_types": {**kinds, "no entity": "unused"}}
    options = {"columns": (0, 1, 2), "header": False, **types}
    store = raykg.prepare(file, out, N_SHARD, seed=SEED, **options)
    assert list(store.type_offsets) == ["a", "a b", "b", "é"]
    assert_holds(store, raykg.KGDataset.read(file, **options))


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"type_columns": (3, 4)}, r"'b' more than one type: \['x', 'y'\]"),
        ({"entity_types": {"a": "x"}}, "no type for 1 or more of the entities, such as 'b'"),
    ],
)
def test_an_entity_needs_exactly_one_type(tmp_path, out, types, message):
    file = write_rows(tmp_path / "g.tsv", ["arbxy", "braxx"])
    with pytest.raises(ValueError, match=message):
        raykg.prepare(file, out, 1, columns=(0, 1, 2), header=False, **types)


def test_a_format_keeps_its_own_ids_types_and_candidates(tmp_path, out):
    for name, content in biokg().items():
        (tmp_path / "biokg" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "biokg" / name).write_bytes(content)
    assert_holds(raykg.prepare(tmp_path / "biokg", out, N_SHARD, seed=SEED), raykg.KGDataset.read(tmp_path / "biokg"))


def test_ids_without_counts_run_to_the_highest(out):
    splits = {"train": np.array([[0, 1, 2]]), "test": np.array([[7, 0, 1]])}
    assert_holds(raykg.prepare(splits, out, N_SHARD, seed=SEED), raykg.KGDataset(8, 2, splits))


def test_a_store_has_only_what_its_manifest_lists(store_path):
    manifest = json.loads((store_path / "manifest.json").read_text())
    data = store_path / manifest["data_folder"]
    assert sorted(store_path.iterdir()) == [data, store_path / "manifest.json"]
    assert sorted(file.name for file in data.iterdir()) == sorted(manifest["files"])
    assert all(file.read_bytes().startswith(b"ARROW1") for file in data.iterdir())


@pytest.mark.parametrize("n_shard", [1, 17])
def test_one_shard_or_more_shards_than_entities(out, n_shard):
    dataset = raykg.KGDataset(5, 2, {"train": random_triples(9, 5, 2)})
    assert_holds(raykg.prepare(dataset, out, n_shard, seed=SEED), dataset, n_shard)


@pytest.mark.usefixtures("small_tasks")
def test_duplicates_are_dropped_within_a_split_with_their_candidates(out):
    train, test = random_triples(700, 9, 3), random_triples(90, 9, 1, seed=1)
    tails = np.arange(180).reshape(90, 2) % 9
    dataset = raykg.KGDataset(9, 3, {"train": train, "test": test}, neg_tails={"test": tails})
    firsts = {name: np.sort(np.unique(rows, axis=0, return_index=True)[1]) for name, rows in dataset.triples.items()}
    kept = {name: dataset.triples[name][rows] for name, rows in firsts.items()}
    expected = raykg.KGDataset(9, 3, kept, neg_tails={"test": tails[firsts["test"]]})
    store = raykg.prepare(dataset, out, N_SHARD, seed=SEED, drop_duplicates=True)
    assert_holds(store, expected)
    assert store.n_duplicates_removed == 790 - sum(map(len, kept.values())) > 0


@pytest.mark.usefixtures("small_tasks")
def test_a_seeded_split_keeps_every_entity_and_relation_in_train(tmp_path):
    rare = [[40 + i, 3 + i, 60 + i] for i in range(20)]
    triples = np.concatenate([random_triples(980, 40, 3), rare])

    def split(rows, seed):
        out = tmp_path / str(len(os.listdir(tmp_path)))
        store = raykg.prepare(raykg.KGDataset(80, 23, {"train": rows}), out, 1, seed=seed, split=(0.5, 0.2, 0.3))
        return {name: list(map(tuple, in_input_order(store.triples(name)).tolist())) for name in store.splits}

    parts = split(triples, 1)
    for name, share in (("train", 0.5), ("valid", 0.2), ("test", 0.3)):
        assert parts[name] == [row for row in map(tuple, triples.tolist()) if row in set(parts[name])]
        assert len(parts[name]) / 1000 == pytest.approx(share, abs=0.06)
    assert sum(map(len, parts.values())) == 1000
    train = np.array(parts["train"])
    assert (len(np.unique(train[:, ::2])), len(np.unique(train[:, 1]))) == (80, 23)
    assert split(triples[::-1], 1) == {name: rows[::-1] for name, rows in parts.items()}
    assert split(triples, 2)["test"] != parts["test"]


def test_a_split_with_only_a_header_does_not_stand_in_the_way_of_splitting(tmp_path, out):
    header = ("head", "relation", "tail")
    write_rows(tmp_path / "g/train.tsv", [header, *labelled(30)])
    write_rows(tmp_path / "g/valid.tsv", [header])
    assert raykg.prepare(tmp_path / "g", out, 1, split=(1, 0, 0)).splits == {"train": 30, "valid": 0, "test": 0}


def test_an_empty_split_keeps_its_candidates(out):
    none = np.empty((0, 3), np.int32)
    triples = {"train": [[0, 0, 1]], "test": none}
    dataset = raykg.KGDataset(5, 1, triples, neg_heads={"test": [4, 2, 3]}, neg_tails={"test": none})
    store = raykg.prepare(dataset, out, 1, seed=SEED, drop_duplicates=True)
    assert_holds(store, dataset, 1)
    assert_same_set(store.triples("test", "h_shard", True), in_memory(dataset, "test", "h_shard", True, 1))


def test_bad_content_names_file_and_line_and_leaves_nothing(tmp_path, out):
    file = write_rows(tmp_path / "g.tsv", [("h", "r", "t", "x") if n == 40 else ("a", "r", "b") for n in range(1, 50)])
    with pytest.raises(ValueError, match=r"\A'.*g\.tsv', line 40"):
        raykg.prepare(file, out, 2, header=False)
    assert not list(out.iterdir())
    with pytest.warns(UserWarning, match=r"g\.tsv': skipped 1 bad row"):
        assert raykg.prepare(file, out, 2, skip_bad_rows=True).splits == {"train": 48}


def test_an_input_without_training_triples_is_refused(tmp_path, out):
    with pytest.raises(ValueError, match="no training triples"):
        raykg.prepare(write_rows(tmp_path / "g.tsv", []), out, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n_shard": 1025}, ValueError, "n_shard must be at most 1024"),
        ({"n_shard": 0}, ValueError, "n_shard must be at least 1"),
        ({"split": (0.5, 0.1, 0.1)}, ValueError, "add up to 1"),
        ({"split": (0, 0.5, 0.5)}, ValueError, "leaves no training triples"),
        ({"split": (0.8, 0.1, 0.1)}, ValueError, "an input with candidates"),
        ({"split": (0.8, 0.1, 0.1), "source": THREE_SPLITS}, ValueError, "has valid and test already"),
        ({"drop_duplicates": "yes"}, TypeError, "True or False"),
        ({"header": True}, TypeError, "header cannot apply to a KGDataset"),
        ({"source": raykg.KGDataset(1, 1, {"../up": [[0, 0, 0]]})}, ValueError, "split's name"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(dataset, out, arguments, error, message):
    with pytest.raises(error, match=message):
        raykg.prepare(**{"source": dataset, "out": out, "n_shard": 2, **arguments})
    assert not out.exists()


def test_an_existing_store_or_other_files_are_left_alone(store_path, dataset, tiny):
    with pytest.raises(FileExistsError, match="holds a store already"):
        raykg.prepare(tiny, store_path, 2)
    assert_holds(raykg.open_store(store_path), dataset)
    with pytest.raises(FileExistsError, match=r"not empty: it has 'tiny\.tsv'"):
        raykg.prepare(tiny, tiny.parent, 2)
    with pytest.raises(NotADirectoryError, match=r"tiny\.tsv"):
        raykg.prepare(tiny, tiny, 2)


def test_ctrl_c_removes_what_was_written(tiny, out, monkeypatch):
    def interrupt(*_):
        assert list(out.glob("data-*/*.arrow"))
        raise KeyboardInterrupt

    monkeypatch.setattr(preparing, "write_split", interrupt)
    with pytest.raises(KeyboardInterrupt):
        raykg.prepare(tiny, out, 2)
    assert not list(out.iterdir())


def test_ctrl_c_just_after_the_manifest_appears_keeps_the_store(tiny, out, monkeypatch):
    move_in = Folder.move_in

    def interrupt(*arguments):
        move_in(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Folder, "move_in", interrupt)
    with pytest.raises(KeyboardInterrupt):
        raykg.prepare(tiny, out, N_SHARD, seed=SEED)
    assert_holds(raykg.open_store(out), raykg.KGDataset.read(tiny))


def test_a_kill_at_the_last_moment_leaves_no_store_and_the_next_attempt_tidies_up(tiny, out):
    code = f"""
import os, signal, raykg
from raykg.folders import Folder
Folder.move_in = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
raykg.prepare({str(tiny)!r}, {str(out)!r}, 2)
"""
    environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -signal.SIGKILL
    (leftover,) = out.iterdir()
    for path in (out, leftover):
        with pytest.raises((FileNotFoundError, ValueError)):
            raykg.open_store(path)
    assert_holds(raykg.prepare(tiny, out, N_SHARD, seed=SEED), raykg.KGDataset.read(tiny))
    assert not leftover.exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["train.by-tail.0001.triples.arrow", "manifest.json"])
def test_a_full_disk_names_the_file(tiny, out, monkeypatch, name):
    write_split = preparing.write_split

    def fill_disk(work, *arguments):
        os.symlink("/dev/full", os.path.join(work.data.path, name))
        return write_split(work, *arguments)

    monkeypatch.setattr(preparing, "write_split", fill_disk)
    with pytest.raises(OSError, match=f"cannot write '.*{name}': No space left") as raised:
        raykg.prepare(tiny, out, 2)
    assert raised.value.errno == errno.ENOSPC
    assert not list(out.iterdir())
