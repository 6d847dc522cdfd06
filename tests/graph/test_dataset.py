import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from raykg import KGDataset

TRIPLES = {"train": [[0, 0, 1], [2, 1, 0]]}
FRAME = pd.DataFrame({"h": ["b", "a", "d"], "t": ["c", "b", "a"], "r": ["s", "r", "r"]}, index=[10, 20, 30])


def labelled(dataset, part="train"):
    entities, relations = dataset.entity_dict, dataset.relation_dict
    return [entities[h] + relations[r] + entities[t] for h, r, t in dataset.triples[part]]


def test_arrays_are_int32_and_read_only():
    dataset = KGDataset(3, 2, TRIPLES, neg_heads={"train": [0, 1, 2]}, neg_tails={"train": [[0], [1]]})
    arrays = [dataset.triples["train"], dataset.neg_heads["train"], dataset.neg_tails["train"]]
    assert [array.shape for array in arrays] == [(2, 3), (1, 3), (2, 1)]
    assert all(array.dtype == np.int32 and not array.flags.writeable for array in arrays)


@pytest.mark.parametrize("kind", [list, pd.Series])
def test_shorter_rows_of_candidates_are_padded(kind):
    dataset = KGDataset(3, 2, TRIPLES, neg_tails={"train": kind([[0, 1], [2, 1]])})
    assert dataset.neg_tails["train"].tolist() == [[0, 1], [2, 1]]
    for given, padded in ([[0, 1], [2]], [[0, 1], [2, -1]]), ([[], [2]], [[-1], [2]]), ([[-1, 1], [2, 0]],) * 2:
        assert KGDataset(3, 2, TRIPLES, neg_tails={"train": kind(given)}).neg_tails["train"].tolist() == padded
    for bad, message in ([[0, 1], [-2]], "holds -2"), ([[0, 1], [3]], "holds 3"), ([[0, 1], 2], "row 1 of neg_tails"):
        with pytest.raises(ValueError, match=message):
            KGDataset(3, 2, TRIPLES, neg_tails={"train": kind(bad)})


def test_absent_attributes_are_none():
    dataset = KGDataset(3, 2, TRIPLES)
    names = ["original_triple_ids", "entity_dict", "relation_dict", "type_offsets", "neg_heads", "neg_tails"]
    assert all(getattr(dataset, name) is None for name in names)
    assert repr(dataset) == "<KGDataset: 3 entities, 2 relations, triples {'train': 2}>"


def test_pickles():
    dataset = pickle.loads(pickle.dumps(KGDataset(3, 2, TRIPLES, None, ["a", "b", "c"], ["r", "s"])))
    assert labelled(dataset) == ["arb", "csa"]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("n_entity", 2**31, ValueError),
        ("n_relation_type", 2.0, TypeError),
        ("triples", {}, ValueError),
        ("triples", [[0, 0, 1]], TypeError),
        ("triples", {"train": [[0, 2, 1]]}, ValueError),
        ("triples", {"train": [[0, 0, -1]]}, ValueError),
        ("triples", {"train": [[2**32, 0, 1]]}, ValueError),
        ("triples", {"train": [[0.0, 0, 1]]}, TypeError),
        ("original_triple_ids", {"train": [0]}, ValueError),
        ("original_triple_ids", {"train": [0, -1]}, ValueError),
        ("entity_dict", ["a", "b"], ValueError),
        ("relation_dict", {"r": 0, "s": 1}, TypeError),
        ("type_offsets", {}, ValueError),
        ("type_offsets", {"x": 1}, ValueError),
        ("type_offsets", {"x": 0, "y": 2, "z": 1}, ValueError),
        ("type_offsets", {"x": 0, "y": 4}, ValueError),
        ("neg_heads", {"test": [0]}, ValueError),
        ("neg_heads", {"train": [3]}, ValueError),
        ("neg_tails", {"train": [[0], [1], [2]]}, ValueError),
        ("neg_tails", {"train": []}, ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=name):
        KGDataset(**{"n_entity": 3, "n_relation_type": 2, "triples": TRIPLES, name: value})


def test_import_is_light():
    code = "import sys, raykg.graph.dataset; print(*{'torch', 'ray', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("n_triple", [100, 1001])
def test_from_triples_deals_every_row_once(n_triple):
    data = np.random.default_rng(n_triple).integers(0, 9, (n_triple, 3))
    dataset = KGDataset.from_triples(data)
    rows = dataset.original_triple_ids
    assert sorted(np.concatenate(list(rows.values()))) == list(range(n_triple))
    assert (dataset.n_entity, dataset.n_relation_type) == (data[:, ::2].max() + 1, data[:, 1].max() + 1)
    for part in ("train", "valid", "test"):
        assert np.array_equal(dataset.triples[part], data[rows[part]])


def test_from_triples_follows_the_seed():
    data = np.random.default_rng(0).integers(0, 9, (100, 3))
    first, same, other = (KGDataset.from_triples(data, seed=s).original_triple_ids["test"].tolist() for s in (1, 1, 2))
    assert first == same != other


def test_from_triples_counts_labels_that_no_triple_uses():
    dataset = KGDataset.from_triples([[0, 0, 1]], (1, 0, 0), entity_dict=["a", "b", "c"], relation_dict=["r", "s"])
    assert (dataset.n_entity, dataset.n_relation_type) == (3, 2)


@pytest.mark.parametrize("split", [(0.5, 0.5), (0.7, 0.2, 0.2), (1.1, -0.1, 0), (0, 0.5, 0.5), 0.8])
def test_bad_split(split):
    with pytest.raises(ValueError, match="split"):
        KGDataset.from_triples(TRIPLES["train"], split)


@pytest.mark.parametrize("columns", [("h", "r", "t"), (0, 2, 1)])
@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", "category"])
def test_from_dataframe(columns, dtype):
    dataset = KGDataset.from_dataframe(FRAME.astype(dtype), *columns, split=(1, 0, 0))
    assert labelled(dataset) == ["bsc", "arb", "dra"]
    assert dataset.entity_dict == ["a", "b", "c", "d"]


def test_from_dataframe_keeps_given_splits():
    dataset = KGDataset.from_dataframe({"train": FRAME[:2], "none": FRAME[:0], "test": FRAME[2:]}, "h", "r", "t")
    assert [labelled(dataset, part) for part in dataset.triples] == [["bsc", "arb"], [], ["dra"]]


def test_from_dataframe_keeps_the_names_of_its_splits():
    for names in ["val", "training"], ["first", "dev"]:
        dataset = KGDataset.from_dataframe(dict(zip(names, [FRAME[:2], FRAME[2:]])), "h", "r", "t")
        assert list(dataset.splits.items()) == list(zip(names, [2, 1]))


def test_from_dataframe_follows_a_split_column():
    frame = FRAME.assign(split=["train", "test", "train"])
    dataset = KGDataset.from_dataframe(frame, "h", "r", "t")
    assert {part: labelled(dataset, part) for part in dataset.triples} == {"train": ["bsc", "dra"], "test": ["arb"]}
    with pytest.raises(ValueError, match="has test already"):
        KGDataset.from_dataframe(frame, "h", "r", "t", split=(0.8, 0.1, 0.1))


def test_from_dataframe_leaves_out_false_triples():
    negated = KGDataset.from_dataframe(FRAME.assign(negated=[False, True, False]), "h", "r", "t", split=(1, 0, 0))
    assert (labelled(negated), list(negated.skipped_false.values())) == (["bsc", "dra"], [1])
    frame = FRAME.assign(label=[1, -1, 1], weight=[0.5, 1.5, 2.5])
    with pytest.raises(ValueError, match="truth_column"):
        KGDataset.from_dataframe(frame, "h", "r", "t")
    dataset = KGDataset.from_dataframe(frame, "h", "r", "t", split=(1, 0, 0), truth_column="label", extra=["weight"])
    assert (labelled(dataset), dataset.extra["train"]["weight"].tolist()) == (["bsc", "dra"], [0.5, 2.5])


def test_a_split_of_negatives_is_refused():
    with pytest.raises(ValueError, match="'test_negatives' is named as negatives"):
        KGDataset(3, 2, {**TRIPLES, "test_negatives": [[1, 0, 2]]})


def test_a_split_of_negatives_that_was_saved_is_left_out(tmp_path):
    KGDataset(3, 2, {**TRIPLES, "other": [[1, 0, 2]]}).save(tmp_path)
    (index,) = tmp_path.glob("*.json")
    index.write_text(index.read_text().replace('"other":', '"test_negatives":'))
    with pytest.warns(UserWarning, match="'test_negatives' is left out"):
        assert KGDataset.read(tmp_path).splits == {"train": 2}


def test_integers_in_a_dataframe_are_labels():
    dataset = KGDataset.from_dataframe(pd.DataFrame([[10, 5, 9]]), 0, 1, 2, {9: "x", 10: "x"}, split=(1, 0, 0))
    assert (dataset.entity_dict, dataset.relation_dict) == (["10", "9"], ["5"])


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_types_get_contiguous_ids(kind):
    types = kind({"a": "gene", "b": "drug", "c": "gene", "d": "drug", "unused": "other"})
    dataset = KGDataset.from_dataframe({"train": FRAME}, "h", "r", "t", types)
    assert dataset.entity_dict == ["b", "d", "a", "c"]
    assert dataset.type_offsets == {"drug": 0, "gene": 2}
    assert labelled(dataset) == ["bsc", "arb", "dra"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"df": FRAME.assign(t=["c", None, "a"])}, ValueError, "row 2: the tail is null"),
        ({"df": FRAME.assign(h=[1, 2, None])}, ValueError, "row 3: the head is null"),
        ({"df": {"test": FRAME.assign(r=["", "r", "r"])}}, ValueError, "row 1: the relation is empty"),
        ({"df": FRAME.assign(h=[1.0, 2.0, 3.0])}, ValueError, "head column"),
        ({"df": FRAME.assign(h=["1", 1, "a"])}, ValueError, "head column"),
        ({"df": FRAME[:0]}, ValueError, "no training triples"),
        ({"df": FRAME.to_numpy()}, TypeError, "DataFrame"),
        ({"head_column": "head"}, ValueError, "must have each of columns=.'head'"),
        ({"head_column": 1}, ValueError, "three different columns"),
        ({"entity_types": {"a": "x", "b": "x", "c": "x", "d": None}}, ValueError, "no type .*'d'"),
        ({"entity_types": {}}, ValueError, "no type for 4 or more"),
        ({"entity_types": pd.Series(list("xxxxy"), list("abcda"))}, ValueError, "'a' more than one type"),
        ({"entity_types": ["x"]}, TypeError, "entity_types"),
    ],
)
def test_from_dataframe_refuses(changes, error, message):
    arguments = {"df": FRAME, "head_column": "h", "relation_column": "r", "tail_column": "t"}
    with pytest.raises(error, match=message):
        KGDataset.from_dataframe(**{**arguments, **changes})
