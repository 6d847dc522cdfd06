"""OpenKE, DGL-KE and LibKGE."""

import pytest

from raykg import KGDataset
from readers.graphs import gzipped

# In each layout, ids are in neither the labels' order nor the file's, and one label is in no triple.
OPENKE = {
    "entity2id.txt": "4\r\nNew York 2\t1\r\n007 2\r\nz\t0\r\nunused\t3",
    "relation2id.txt": "2\ns\t0\nr\t1\n",
    "train2id.txt": "\ufeff2\n0 2 1\n\n2\t1  0 \n",
    "valid2id.txt": "",
    "test2id.txt.gz": gzipped("1\n1 0 1\n"),
    "test2id_all.txt": "1\n0\t1 0 1\n",
    "train.txt": "labels\tin any\torder\n",
}
ENTITIES, RELATIONS = "1\tNew York 2\n2\t007\n0\tz\n3\tunused\n", "0\ts\n1\tr\n"
DGLKE = {
    "entities.dict": ENTITIES,
    "relations.dict": RELATIONS,
    "train.txt": "z\tr\t007\n007\ts\tNew York 2\n",
    "valid.txt": "",
    "test.txt": "New York 2\tr\tz\n",
}
LIBKGE = {
    "entity_ids.del": ENTITIES,
    "relation_ids.del": RELATIONS,
    "train.del": "0\t1\t2\n2\t0\t1\n",
    "train_sample.del": "0\t1\t2\n",
    "valid.del": "",
    "test.del": "1\t1\t0\n",
    "train.txt": DGLKE["train.txt"],
}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("format", "files"), [("openke", OPENKE), ("dglke", DGLKE), ("libkge", LIBKGE)])
def test_ids_are_kept(write, format, files, is_named):
    dataset = KGDataset.read(write(files), format=format if is_named else None)
    triples = {part: split.tolist() for part, split in dataset.triples.items()}
    assert triples == {"train": [[0, 1, 2], [2, 0, 1]], "valid": [], "test": [[1, 1, 0]]}
    assert (dataset.entity_dict, dataset.relation_dict) == (["z", "New York 2", "007", "unused"], ["s", "r"])


def maps(entity_name, relation_name, line="{label}\t{id}\n", counted=False):
    files = {entity_name: ["z", "New York 2", "007", "unused"], relation_name: ["s", "r"]}
    return {
        name: f"{len(labels)}\n" * counted + "".join(line.format(label=each, id=n) for n, each in enumerate(labels))
        for name, labels in files.items()
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "files",
    [
        maps("entity2id.txt", "relation2id.txt"),
        maps("entity2id.txt", "relation2id.txt", counted=True),
        maps("entity2id.txt", "relation2id.txt", "{id} {label}\n"),
        maps("entity2id.txt", "relation2id.txt", "{label}\t{id}\t1999-##-##\t0\n"),
        maps("entities.dict", "relations.dict"),
        maps("entity.dict", "relation.dict", "{id}|{label}\n"),
        maps("entities.dict", "relations.dict", "{label},{id}\n"),
    ],
)
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("train.txt", "z\tr\t007\n007\ts\tNew York 2\n", {}),
        ("train.txt", "z\t007\tr\n007\tNew York 2\ts\n", {}),
        ("train.tsv", "r|z|007\ns|007|New York 2\n", {}),
        ("train.csv", 'z,r,007\n007,s,"New York 2"\n', {}),
        ("train.txt", "0\t1\t2\n2\t0\t1\n", {}),
        ("train.txt", "0 2 1\n2 1 0\n", {}),
        ("train.txt", "0\t1\t2\t24\t0\n2\t0\t1\t48\t0\n", {"columns": (0, 1, 2)}),
        ("train.txt", "z\tr\t007\t1\nz\tr\tz\t-1\n007\ts\tNew York 2\t1\n", {"truth_column": 3}),
    ],
)
def test_maps_settle_what_the_splits_beside_them_hold(write, files, name, content, options):
    dataset = KGDataset.read(write({**files, name: content}), **options)
    assert dataset.triples["train"].tolist() == [[0, 1, 2], [2, 0, 1]]
    assert (dataset.entity_dict, dataset.relation_dict) == (["z", "New York 2", "007", "unused"], ["s", "r"])


def test_triple2id_is_the_train_split(write):
    files = {**maps("entity2id.txt", "relation2id.txt"), "triple2id.txt": "1\n0 2 1\n"}
    assert KGDataset.read(write(files)).triples["train"].tolist() == [[0, 1, 2]]


def test_triple2id_beside_splits_of_text_is_their_list(write):
    files = {"train.txt": "0\t1\t2\n", "test.txt": "2\t0\t3\n", "triple2id.txt": "0\t1\t2\n2\t0\t3\n"}
    assert KGDataset.read(write({**maps("entity2id.txt", "relation2id.txt"), **files})).splits == {
        "train": 1,
        "test": 1,
    }


def test_integers_that_could_be_ids_or_labels(write, recwarn):
    folder = write({"entities.dict": "0\t2\n1\t0\n2\t1\n", "relations.dict": "0\t0\n", "train.txt": "0\t0\t2\n"})
    assert KGDataset.read(folder, integers="ids").triples["train"].tolist() == [[0, 0, 2]]
    assert KGDataset.read(folder, integers="labels").triples["train"].tolist() == [[1, 0, 0]]
    assert not recwarn
    with pytest.raises(ValueError, match=r"as ids and as labels.*integers='ids'"):
        KGDataset.read(folder)


def test_ids_that_fit_two_orders(write):
    folder = write({**maps("entity2id.txt", "relation2id.txt"), "train.txt": "3\t0\t1\n"})
    with pytest.raises(ValueError, match=r"relation in column 1 and in column 2.*columns=\(0, 2, 1\)"):
        KGDataset.read(folder)
    assert KGDataset.read(folder, columns=(0, 2, 1)).triples["train"].tolist() == [[3, 1, 0]]


def test_ids_beside_dictionaries_are_head_relation_tail(write):
    folder = write({**maps("entities.dict", "relations.dict"), "train.txt": "3\t0\t1\n"})
    assert KGDataset.read(folder).triples["train"].tolist() == [[3, 0, 1]]


def test_a_header_and_a_split_column_count_beside_maps(write):
    rows = "tail,head,relation,split\n007,z,r,train\nz,007,s,test\n"
    dataset = KGDataset.read(write({**maps("entities.dict", "relations.dict"), "train.csv": rows}))
    assert {part: ids.tolist() for part, ids in dataset.triples.items()} == {"train": [[0, 1, 2]], "test": [[2, 0, 0]]}


def test_one_file_is_the_train_split_with_the_labels_beside_it(write):
    dataset = KGDataset.read(write(OPENKE) / "test2id.txt.gz")
    assert (dataset.triples["train"].tolist(), list(dataset.triples), dataset.n_entity) == ([[1, 1, 0]], ["train"], 4)


def test_without_labels_the_highest_ids_give_the_counts(write):
    dataset = KGDataset.read(write({"train2id.txt": "1\n0 7 2\n", "test2id.txt": "1\n9 0 0\n"}))
    assert (dataset.n_entity, dataset.n_relation_type, dataset.entity_dict) == (10, 3, None)


def test_skipped_rows_count_towards_the_declared_number(write):
    dataset = KGDataset.read(write({**OPENKE, "train2id.txt": "2\n0 1\n0 2 1\n"}), skip_bad_rows=True)
    assert (dataset.triples["train"].tolist(), list(dataset.skipped_rows.values())) == ([[0, 1, 2]], [1])


@pytest.mark.parametrize(
    ("files", "name", "content", "message"),
    [
        ({}, "train2id.txt", "5\n0 1 0", "line 1: .*5 declared, 1 found"),
        ({}, "train2id.txt", "0 1 0\n", "line 1: expected the number of rows"),
        ({}, "train2id.txt", "1\n0 2147483647 0\n", "line 2: the tail is 2147483647, but ids run from 0 to 2147483646"),
        ({}, "train.del", f"0 0 0\n{2**32} 0 0\n", "line 2: the head is 4294967296"),
        ({}, "train.del", f"{2**64} 0 0\n", "line 1: expected three integers"),
        (OPENKE, "train2id.txt", "2\n0 1 0\n\n-1 1 0\n", "line 4: the head is -1"),
        (OPENKE, "train2id.txt", "1\n0 1 2\n", "line 2: the relation is 2, but ids run from 0 to 1"),
        (OPENKE, "train2id.txt", "1\n0 1 1.0\n", r"line 2: expected three integers \(head, tail, relation\)"),
        (OPENKE, "train2id.txt", "0\n", None),
        (OPENKE, "relation2id.txt", "3\ns\t0\nr\t1\n", "line 1: .*3 declared, 2 found"),
        (OPENKE, "relation2id.txt", "2\ns\t0\nr\n", "line 3: expected a label and then its id"),
        (OPENKE, "relation2id.txt", "2\ns\t1\nr\t1\n", "line 3: the id 1 already has a label"),
        (OPENKE, "entity2id.txt", f"{2**31}\n", "must be from 1 to 2147483647"),
        (LIBKGE, "test.del", "0\t0\t4\n", "line 1: the tail is 4, but ids run from 0 to 3"),
        (LIBKGE, "relation_ids.del", "1\ts\n2\tr\n", "line 2: the id is 2, but ids run from 0 to 1"),
        ({**DGLKE, "train.txt": "0\t1\t2\n"}, "test.txt", "0\t0\t1\n\n0\t0\t4\n", "line 3: the tail is '4', but ids"),
        (DGLKE, "test.txt", "z\tr\tz\n\nz\tr\tr\n", "line 3: the tail 'r' is not in entities.dict"),
        (DGLKE, "relations.dict", "0\ts\n1\tr\n2\ts\n", "the label 's' has more than one id"),
        (DGLKE, "relations.dict", "0\ts\nr\n", "line 2: expected an id and then its label"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_refusals(write, files, name, content, message):
    with pytest.raises(ValueError, match=f"{name}'.*{message}" if message else f"no training triples.*{name}"):
        KGDataset.read(write({**files, name: content}))


@pytest.mark.parametrize("options", [{"columns": (0, 2, 1)}, {"entity_types": {"z": "letter"}}])
def test_options_that_would_be_ignored_are_refused(write, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KGDataset.read(write(OPENKE), **options)
