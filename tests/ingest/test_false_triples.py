"""Triples that are known to be false: where they come from, and that they never pass for facts."""

import numpy as np
import pyarrow as pa
import pytest

from raykg import KGDataset

TRAIN, TEST = "a\tr\tb\nb\ts\tc\nb\tr\tc\n", "a\tr\tc\n"
FALSE = [("c", "r", "a"), ("c", "r", "new"), ("b", "s", "a"), ("a", "new", "b"), ("c", "r", "a")]
KEPT = [FALSE[0], FALSE[2], FALSE[4]]


def text(rows, end="\n"):
    return "".join("\t".join(row) + end for row in rows)


def folder(path, **files):
    for name, content in {"train": TRAIN, "test": TEST, **files}.items():
        (path / f"{name}.tsv").write_text(content)
    return path


def labelled(graph):
    entities, relations = graph.entity_dict, graph.relation_dict
    by_split = graph.false_triples.items()
    return {split: [(entities[h], relations[r], entities[t]) for h, r, t in rows.tolist()] for split, rows in by_split}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"test_negatives": text(FALSE)}, {}),
        ({"neg_test": text(FALSE), "negatives": TRAIN}, {}),
        ({"test": TEST.replace("\n", "\t1\n") + text(FALSE, "\t-1\n")}, {"truth_column": 3}),
        ({"test_negatives": TRAIN}, {"false_triples": {"test": FALSE}}),
        ({}, {"false_triples": {"testing": pa.table(list(zip(*FALSE)), ["head", "relation", "tail"])}}),
    ],
)
def test_they_keep_their_order_and_add_nothing_to_the_graph(tmp_path, files, options):
    graph = KGDataset.read(folder(tmp_path, **files), **options)
    assert (labelled(graph), graph.skipped_false_triples) == ({"test": KEPT}, 2)
    assert (graph.n_entity, graph.n_relation_type, graph.splits) == (3, 2, {"train": 3, "test": 1})
    assert graph.false_triples["test"].dtype == np.int32
    graph.save(tmp_path / "saved")
    assert labelled(KGDataset.read(tmp_path / "saved")) == labelled(KGDataset.read(graph)) == {"test": KEPT}
    assert labelled(KGDataset.read(graph, drop_duplicates=True)) == {"test": KEPT[:2]}


def test_a_split_column_divides_them_too():
    rows = [("a", "r", "b", "train", 1), ("b", "r", "a", "test", 0), ("a", "r", "a", "train", 0)]
    graph = KGDataset.read([("head", "relation", "tail", "split", "true"), *rows], truth_column="true")
    assert labelled(graph) == {"train": [("a", "r", "a")], "test": [("b", "r", "a")]}


def test_they_may_lack_the_extra_columns_and_follow_id_spaces(tmp_path):
    files = {
        "train": "head\trelation\ttail\tw\n1\tr\t1\t5\n2\tr\t3\t6\n",
        "test": "",
        "train_neg": "1\tr\t3\n3\tr\t1\n",
    }
    graph = KGDataset.read(folder(tmp_path, **files), extra=["w"], id_spaces=("user", "item"))
    assert (labelled(graph), graph.skipped_false_triples) == ({"train": [("user:1", "r", "item:3")]}, 1)


def test_negatives_that_are_no_triples_are_left_out_with_a_warning(tmp_path):
    folder(tmp_path, test_negatives="a\tb\tc\ta\tb\n")
    with pytest.warns(UserWarning, match="negatives of test are left out"):
        assert KGDataset.read(tmp_path).false_triples == {}
    assert KGDataset.read(tmp_path, false_triples={}).false_triples == {}
    with pytest.raises(ValueError, match="found 5 columns"):
        KGDataset.read(tmp_path, false_triples={"test": tmp_path / "test_negatives.tsv"})


def test_they_take_the_ids_of_a_vocabulary(tmp_path):
    graph, old = KGDataset.read(folder(tmp_path, test_neg=text(FALSE))), KGDataset.read([("new", "r", "c")])
    assert labelled(KGDataset.read(graph, vocabulary=old)) == {"test": KEPT}
    assert labelled(KGDataset.read(tmp_path, vocabulary=old)) == {"test": [*FALSE[:3], FALSE[4]]}
    fewer = KGDataset.read(graph, vocabulary=KGDataset.read([("a", "s", "b"), ("c", "s", "a")]), unknown="skip")
    assert (labelled(fewer), fewer.skipped_false_triples) == ({"test": [FALSE[2]]}, 2)


def test_extending_adds_the_new_ones_after_the_old(tmp_path):
    old = KGDataset.read(folder(tmp_path, test_neg=text(FALSE)))
    assert labelled(old.extend([("new", "r", "a")])) == {"test": KEPT}
    assert labelled(old.extend([("new", "r", "a")], false_triples={"test": FALSE[1:2]})) == {"test": [*KEPT, FALSE[1]]}


def test_ids():
    rows = np.array([[0, 0, 1, 1], [1, 0, 0, -1], [1, 0, 5, -1]])
    graph = KGDataset.read(rows, truth_column=3)
    assert (graph.n_entity, graph.false_triples["train"].tolist(), graph.skipped_false_triples) == (2, [[1, 0, 0]], 1)
    with pytest.raises(ValueError, match="are ids, but the input has labels"):
        KGDataset.read(KEPT, false_triples={"train": rows[:, :3]})


def test_the_constructor_takes_ids_or_labels():
    def made(false):
        triples = {"train": [[0, 0, 1]], "test": [[1, 1, 2]]}
        return KGDataset(3, 2, triples, None, list("abc"), list("rs"), false_triples=false)

    assert labelled(made({"test": FALSE, "train": [[2, 0, 0]]})) == {"train": KEPT[:1], "test": KEPT}
    assert labelled(made({"test": []})) == {"test": []}
    with pytest.raises(ValueError, match="holds 3"):
        made({"test": [[3, 0, 0]]})
    with pytest.raises(ValueError, match="not 'valid'"):
        made({"valid": FALSE})


def test_splitting_deals_them_in_the_same_shares():
    rows = np.random.default_rng(0).integers(0, (60, 2, 60, 2), (4000, 4))
    graph = KGDataset.read(rows, truth_column=3, split=(0.6, 0.2, 0.2))
    assert sorted(np.concatenate(list(graph.false_triples.values())).tolist()) == sorted(
        rows[rows[:, 3] == 0, :3].tolist()
    )
    shares = [len(triples) / 2000 for triples in graph.false_triples.values()]
    assert shares == pytest.approx([0.6, 0.2, 0.2], abs=0.06)
    pairs = [{frozenset(row) for row in triples[:, ::2].tolist()} for triples in graph.false_triples.values()]
    assert not pairs[0] & (pairs[1] | pairs[2])
    with pytest.raises(ValueError, match="has 'test', but the graph's splits are"):
        KGDataset.read(rows[:, :3], false_triples={"test": rows[:, :3]})


def judged_rows(seed=0):
    """Head, relation, tail, truth and time."""
    return np.random.default_rng(seed).integers(0, (80, 3, 80, 2, 10), (4000, 5))


@pytest.mark.parametrize(("split_by", "ends"), [("head", [0]), ("tail", [2]), ("entity", [0, 2])])
def test_they_are_about_the_same_held_out_entities_as_the_true_ones(split_by, ends):
    graph = KGDataset.read(judged_rows()[:, :4], truth_column=3, split=(0.6, 0.2, 0.2), split_by=split_by)
    for split, false in graph.false_triples.items():
        is_seen = np.isin(false[:, ends], graph.triples["train"][:, ends]).all(axis=1)
        assert len(false)
        assert (is_seen == (split == "train")).all()


@pytest.mark.parametrize("split_by", ["pair", "triple", "tail"])
def test_only_those_of_the_chosen_relations_are_held_out(split_by):
    rows = judged_rows()[:, :4]
    graph = KGDataset.read(rows, truth_column=3, split=(0.6, 0.2, 0.2), split_by=split_by, split_relations=[1])
    assert [set(false[:, 1].tolist()) for false in graph.false_triples.values()] == [{0, 1, 2}, {1}, {1}]


def test_they_follow_the_true_triples_between_the_same_entities():
    graph = KGDataset.read(judged_rows()[:, :4], truth_column=3, split=(1, 0, 0))
    graph = KGDataset.read(graph, split=(0.6, 0.2, 0.2))
    split_of = {frozenset(row): split for split, true in graph.triples.items() for row in true[:, ::2].tolist()}
    for split, false in graph.false_triples.items():
        assert {split_of.get(frozenset(row), split) for row in false[:, ::2].tolist()} == {split}


def test_a_cut_at_given_times_deals_them_in_the_shares_that_it_gives():
    options = {"truth_column": 3, "time": 4, "split_at": (5, 8)}
    graph = KGDataset.read(judged_rows(), **options)
    for each, total in [(graph, 2000), (graph.extend(judged_rows(1), **options), 4000)]:
        assert [len(false) / total for false in each.false_triples.values()] == pytest.approx([0.5, 0.3, 0.2], abs=0.05)


@pytest.mark.parametrize(("edges", "test"), [("msg", "test"), ("inference", "inference_test")])
def test_each_graph_of_an_inductive_folder_has_its_own(tmp_path, edges, test):
    files = {"train": TRAIN, edges: "x\tr\ty\ny\ts\tz\n", test: "x\tr\tz\n"}
    for name, content in {**files, "train_negatives": "c\tr\ta\n", f"{test}_negatives": "z\tr\tx\n"}.items():
        (tmp_path / f"{name}.txt").write_text(content)
    for part, expected in [("training", {"train": [("c", "r", "a")]}), ("inference", {"test": [("z", "r", "x")]})]:
        assert labelled(KGDataset.read(tmp_path, part=part)) == expected
        assert not KGDataset.read(tmp_path, part=part, false_triples={}).false_triples
