"""A second graph, with other entities, takes over the relations of the first."""

import json

import pytest

import raykg
from raykg import KGDataset
from raykg.cli.main import main
from readers.graphs import delimited, labelled


def rows(prefix, relations, n=60):
    return [(f"{prefix}{i % 17}", f"r{relations[i % len(relations)]}", f"{prefix}{i * 5 % 19}") for i in range(n)]


TRAINING, INFERENCE = rows("a", [1, 3, 5, 7]), rows("b", [7, 2, 5])
SPLITS = {"train": INFERENCE[:40], "valid": INFERENCE[40:50], "test": INFERENCE[50:]}
RELATIONS = ["r1", "r3", "r5", "r7", "r2"]
ILPC, INGRAM = ("inference", "inference_validation", "inference_test"), ("msg", "valid", "test")


def write(folder, names=ILPC, **more):
    folder.mkdir(exist_ok=True)
    for name, its_rows in {"train": TRAINING, **dict(zip(names, SPLITS.values())), **more}.items():
        (folder / f"{name}.txt").write_text(delimited(its_rows))
    return folder


def by_split(graph):
    return {split: labelled(graph, split) for split in graph.triples}


def test_only_the_relations_are_shared():
    training = KGDataset.read(TRAINING, entity_types={f"a{i}": "old" for i in range(19)})
    options = {
        "entity_types": {f"b{i}": "yx"[i % 2] for i in range(19)},
        "false_triples": {"test": [("b0", "r3", "b1")]},
    }
    graph, alone = KGDataset.read(SPLITS, relation_vocabulary=training, **options), KGDataset.read(SPLITS, **options)
    assert (graph.relation_dict, by_split(graph)) == (RELATIONS, SPLITS)
    assert (graph.entity_dict, graph.type_offsets) == (alone.entity_dict, alone.type_offsets)
    assert graph.false_triples["test"].tolist() == [[graph.entity_dict.index("b0"), 1, graph.entity_dict.index("b1")]]
    assert by_split(KGDataset.read(alone, relation_vocabulary=training)) == SPLITS


def test_unknown_is_about_the_relations():
    training = KGDataset.read(TRAINING)
    with pytest.raises(ValueError, match="lacks 1 of the input's relation labels, such as 'r2'"):
        KGDataset.read(INFERENCE, relation_vocabulary=training, unknown="error")
    graph = KGDataset.read(INFERENCE, relation_vocabulary=training, unknown="skip")
    assert labelled(graph, "train") == [row for row in INFERENCE if row[1] != "r2"]
    assert (graph.relation_dict, graph.skipped_unknown) == (RELATIONS[:4], {"train": 20})
    with pytest.raises(ValueError, match="Pass one"):
        KGDataset.read(INFERENCE, relation_vocabulary=training, vocabulary=training)


@pytest.mark.parametrize("names", [ILPC, INGRAM])
def test_a_folder_with_two_graphs(tmp_path, names):
    write(tmp_path, names, everything=INFERENCE)
    with pytest.raises(ValueError, match=r"part='training'.*part='inference'"):
        KGDataset.read(tmp_path)
    assert by_split(KGDataset.read(tmp_path, part="training")) == {"train": TRAINING}
    inference = KGDataset.read(tmp_path, part="inference")
    assert (inference.relation_dict, inference.n_entity, by_split(inference)) == (RELATIONS, 19, SPLITS)
    with pytest.raises(ValueError, match="'r2'"):
        KGDataset.read(tmp_path, part="inference", unknown="error")


def test_further_files_are_not_lost(tmp_path):
    write(tmp_path, valid=rows("a", [3], 9))
    assert KGDataset.read(tmp_path, part="training").splits == {"train": 60, "valid": 9}
    with pytest.raises(ValueError, match=r"more.txt.*would be left out"):
        KGDataset.read(write(tmp_path, more=rows("b", [1], 30)), part="inference")


def test_graphs_of_ids_have_as_many_relations(tmp_path):
    for name, its_rows in {"train": [(0, 8, 1), (1, 0, 2)], "msg": [(0, 1, 1)], "test": [(1, 1, 0)]}.items():
        (tmp_path / f"{name}.txt").write_text(delimited(its_rows))
    inference = KGDataset.read(tmp_path, part="inference", integers="ids")
    assert (inference.n_entity, inference.n_relation_type, inference.triples["test"].tolist()) == (2, 9, [[1, 1, 0]])


def test_part_needs_two_graphs(tmp_path):
    for source in (TRAINING, write(tmp_path, ()), tmp_path / "train.txt"):
        with pytest.raises(ValueError, match="needs a folder with two graphs"):
            KGDataset.read(source, part="training")
    with pytest.raises(ValueError, match="part must be"):
        KGDataset.read(tmp_path, part="test")


def test_the_commands(tmp_path, capsys):
    raw, first, second = write(tmp_path / "raw"), tmp_path / "first", tmp_path / "second"
    assert main(["inspect", str(raw)]) == 1
    assert "--part 'inference'" in capsys.readouterr().err
    assert main(["inspect", str(raw), "--part=inference", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["n_relation_type"] == 5
    assert main(["save", str(raw), str(first), "--part=training"]) == 0
    assert main(["save", str(raw / "inference.txt"), str(second), f"--relation-vocabulary={first}"]) == 0
    assert KGDataset.read(second).relation_dict == RELATIONS


@pytest.mark.usefixtures("cluster")
def test_prepare_gives_the_same_ids(tmp_path):
    expected = KGDataset.read(write(tmp_path / "raw"), part="inference")
    raykg.prepare(TRAINING, tmp_path / "first", 2)
    for store in (
        raykg.prepare(tmp_path / "raw", tmp_path / "part", 2, part="inference"),
        raykg.prepare(SPLITS, tmp_path / "second", 2, relation_vocabulary=tmp_path / "first"),
    ):
        assert (store.entity_dict, store.relation_dict) == (expected.entity_dict, RELATIONS)
        assert all((store.read_triples(split) == expected.triples[split]).all() for split in SPLITS)
