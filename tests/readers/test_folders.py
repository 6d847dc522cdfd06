"""Files that would be left out of a graph, or joined to the wrong split."""

import json

import pytest

from raykg import KGDataset, open_store, prepare
from readers.graphs import ROLES, delimited, json_lines, labelled, parquet, table

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [(f"e{n % 53}", f"r{n % 3}", f"e{(n * 7 + 1) % 59}") for n in range(300)]
TRAIN, TEST, MORE = ROWS[:200], ROWS[200:250], ROWS[250:]
OTHER = [(f"new {head}", f"new {relation}", f"new {tail}") for head, relation, tail in ROWS]
ENTITIES = [f"e{n}" for n in range(59)]
IDS = [[int(label[1:]) for label in row] for row in ROWS]


@pytest.fixture
def folder(write):
    return lambda files: write(
        {name: delimited(rows) if isinstance(rows, list) else rows for name, rows in files.items()}
    )


def by_split(dataset):
    return {part: labelled(dataset, part) for part in dataset.triples}


@pytest.mark.parametrize("path", ["", "*.txt"])
def test_facts_come_first_in_train(folder, path):
    path = folder({"facts.txt": TRAIN[:150], "train.txt": TRAIN[150:], "test.txt": TEST}) / path
    assert by_split(KGDataset.read(path)) == {"train": TRAIN, "test": TEST}


def test_a_dict_may_have_any_names_and_lists_of_paths(folder):
    path = folder({"facts.txt": MORE, "train.txt": TRAIN, "test.txt": TEST})
    facts, train, test = (path / f"{name}.txt" for name in ("facts", "train", "test"))
    dataset = KGDataset.read({"facts": facts, "Dev": test, "train": [train, test]})
    assert list(by_split(dataset).items()) == [("train", TRAIN + TEST), ("valid", TEST), ("facts", MORE)]


@pytest.mark.parametrize("name", ["test_negatives", "neg", "validNeg", "testneg", "false-triples", "corrupted"])
def test_a_split_of_negatives_is_refused(name):
    with pytest.raises(ValueError, match=f"{name!r} is named as negatives"):
        KGDataset.read({"train": TRAIN, name: TEST})


@pytest.mark.parametrize("name", ["negotiations", "test_without_negatives"])
def test_other_names_are_not_of_negatives(name):
    assert KGDataset.read({"train": TRAIN, name: TEST}).splits == {"train": 200, name: 50}


def test_positive_splits_beside_negative_ones(folder):
    path = folder({"train_pos.txt": TRAIN, "test_pos.txt": TEST, "train_neg.txt": MORE, "test_neg.txt": MORE})
    assert by_split(KGDataset.read(path)) == {"train": TRAIN, "test": TEST}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_hard.txt", MORE),
        ("training.txt", MORE),
        ("one.txt", MORE[:1]),
        ("all.txt", ROWS),
        ("aux", MORE),
        ("aux.txt", [(head, tail, relation) for head, relation, tail in MORE]),
        ("aux.txt", [(n, *row) for n, row in enumerate(MORE)]),
        ("aux.csv", delimited([ROLES, *MORE], ",")),
        ("aux.jsonl", json_lines(MORE)),
        ("aux.parquet", parquet(table(MORE))),
        ("other_relations.txt", [(head, "s", tail) for head, _, tail in MORE]),
        ("other_graph.txt", OTHER),
        ("attributes.txt", [(head, "is", "thing") for head, _, _ in ROWS]),
        ("test_hard/0.tsv", MORE),
    ],
)
def test_triples_beside_the_splits_are_not_dropped(folder, name, content):
    path = folder({"train.txt": TRAIN, "test.txt": TEST, name: content})
    with pytest.raises(ValueError, match=f"{name}': this has triples that no split has.*pass a dict"):
        KGDataset.read(path)


def test_other_files_beside_the_splits_are_left_alone(folder):
    files = {
        "train.txt": TRAIN,
        "test.txt": TEST,
        "all.txt": TEST + TRAIN,
        "kg.csv": delimited([("from", "to", "how"), *((head, tail, relation) for head, relation, tail in TRAIN)], ","),
        "train_sample.txt": TRAIN[::9],
        "test_negatives.txt": MORE,
        "entities.txt": [(each,) for each in ENTITIES],
        "entity2text.txt": [(each, f"the town of {each}") for each in ENTITIES],
        "nodes.tsv": [("id", "kind", "name"), *((each, "town", each.upper()) for each in ENTITIES)],
        "names.tsv": [(each, "town", each) for each in ENTITIES],
        "relations.tsv": [(f"r{n}", "town", "town") for n in range(3)],
        "similar.tsv": [(head, tail, n / 100) for n, (head, _, tail) in enumerate(MORE)],
        "stat.txt": [(59, 3, 0)],
        "results.csv": delimited([("epoch", "loss", "mrr"), *((n, 1 / (n + 1), 0.5) for n in range(30))], ","),
        "README": "A graph of towns.\nIt has three splits, and is made up.\nCite it as you like\n",
        "entities.json": json.dumps([{"id": each} for each in ENTITIES]),
        "model.bin": bytes(range(256)),
        "old/train.txt": MORE,
    }
    assert by_split(KGDataset.read(folder(files))) == {"train": TRAIN, "test": TEST}


def test_a_subfolder_beside_subfolders_is_not_dropped(folder):
    with pytest.raises(ValueError, match=r"support/0\.tsv': this has triples"):
        KGDataset.read(folder({"train/0.tsv": TRAIN, "support/0.tsv": MORE}))


@pytest.mark.parametrize("stray", [MORE, IDS[250:]])
def test_triples_beside_id_maps_are_not_dropped(folder, stray):
    files = {
        "entity2id.txt": [(each, n) for n, each in enumerate(ENTITIES)],
        "relation2id.txt": [(f"r{n}", n) for n in range(3)],
        "train2id.txt": [(200,), *((head, tail, relation) for head, relation, tail in IDS[:200])],
        "type_constrain.txt": [(3,), *((n % 3, n + 1, *range(n + 1)) for n in range(6))],
        "train.txt": TRAIN,
    }
    assert KGDataset.read(folder(files)).splits == {"train": 200}
    with pytest.raises(ValueError, match=r"aux\.txt': this has triples"):
        KGDataset.read(folder({"aux.txt": stray}))


def folds(n_fold, name="{part}_{k}.tsv"):
    return {
        name.format(part=part, k=k): [row for n, row in enumerate(ROWS) if (n % n_fold == k) == (part == "test")]
        for part in ("train", "test")
        for k in range(n_fold)
    }


@pytest.mark.parametrize(
    ("files", "path"),
    [
        (folds(2), ""),
        (folds(5), ""),
        (folds(5), "*.tsv"),
        (folds(5, "fold{k}/{part}.tsv"), "*/train.tsv"),
        (folds(5, "{part}/fold={k}/0.tsv"), ""),
        ({"train_1.tsv": ROWS[:20], "train_2.tsv": ROWS}, ""),
        ({"train_small.tsv": ROWS[:20], "train_full.tsv": ROWS}, "*.tsv"),
        ({"train_1.tsv": ROWS[:20], "train_50.tsv": ROWS[20:]}, ""),
        ({"train.tsv": TRAIN, "test_1.tsv": TEST[:20], "test_2.tsv": TEST}, ""),
    ],
)
def test_folds_and_subsets_are_not_parts(folder, files, path):
    with pytest.raises(ValueError, match=r"folds or subsets.*list them"):
        KGDataset.read(folder(files) / path)


def test_parts_are_joined(folder):
    path = folder({f"train_{n}.tsv": [ROLES, *ROWS[n * 100 : n * 100 + 100]] for n in range(3)})
    assert labelled(KGDataset.read(path)) == ROWS
    assert labelled(KGDataset.read(path / "*[02].tsv")) == ROWS[:100] + ROWS[200:]


def test_years_may_repeat_their_triples(folder):
    assert labelled(KGDataset.read(folder({f"train/{year}.tsv": TRAIN for year in (2020, 2021)}))) == TRAIN * 2


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"trainSet.tsv": TRAIN, "testSet.tsv": TEST}, "*.tsv", "different splits"),
        ({"trainset.tsv": TRAIN, "testset.tsv": TEST}, "*.tsv", "different splits"),
        ({"train/a_train.tsv": TRAIN, "train/a_dev.tsv": TEST}, "", "different splits"),
        ({"y=1/set=train/0.tsv": TRAIN, "y=1/set=test/0.tsv": TEST}, "", "different splits"),
        ({"test.tsv": TEST, "test_negatives.tsv": MORE}, "test*", "named as negatives"),
        ({"train.tsv": TRAIN, "test/pos.tsv": TEST, "test/neg.tsv": MORE}, "", "named as negatives"),
    ],
)
def test_splits_are_not_parts(folder, files, path, message):
    with pytest.raises(ValueError, match=message):
        KGDataset.read(folder(files) / path)


def test_a_path_in_a_dict_is_one_split(folder):
    path = folder({"a/train.tsv": TRAIN, "a/test.tsv": TEST, "b/kg.tsv": TRAIN, "b/held.tsv": TEST})
    with pytest.raises(ValueError, match="different splits"):
        KGDataset.read({"train": path / "a"})
    with pytest.raises(ValueError, match=r"held\.tsv': this is in the split 'test'"):
        KGDataset.read({"train": path / "b/*.tsv", "test": path / "b/held.tsv"})


@pytest.mark.filterwarnings("default")
def test_prepare_takes_the_same_names(cluster, folder, tmp_path, monkeypatch):
    path = folder({"g/facts.txt": MORE, "g/train.txt": TRAIN, "g/test.json": json.dumps(TEST)}) / "g"
    splits = {"train": [path / "facts.txt", path / "train.txt"], "test_hard": path / "test.json"}
    assert prepare(splits, tmp_path / "store", 2).splits == {"train": 250, "test_hard": 50}
    with pytest.raises(ValueError, match="named as negatives"):
        prepare({**splits, "negatives": path / "test.json"}, tmp_path / "refused", 2)

    # Release 0.2 could store such a split.
    with monkeypatch.context() as patch:
        patch.setattr("raykg.readers.splits.holds_negatives", lambda name: False)
        prepare({**splits, "negatives": path / "test.json"}, tmp_path / "old", 2)
    with pytest.warns(UserWarning, match="'negatives' is left out"):
        assert open_store(tmp_path / "old").splits == {"train": 250, "test_hard": 50}
