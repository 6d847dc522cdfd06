"""Data in memory, given in place of a path."""

import numpy as np
import pandas as pd
import pytest

from raykg import KGDataset
from readers.graphs import AB, ROLES, labelled, table


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (table(AB), {}),
        (table(AB).to_batches()[0], {}),
        (table(AB).to_reader(), {}),
        (table(AB).to_pandas()[["tail", "head", "relation"]].assign(unused=[1, "mixed"]), {}),
        (table(AB, "xyz").to_pandas().astype("category"), {"columns": ("x", "y", "z")}),
        (pd.DataFrame(AB), {}),
        (np.array(AB), {}),
        (AB, {}),
        ([ROLES[::-1], *(row[::-1] for row in AB)], {}),
        (list(table(AB).to_pandas()[["tail", "head", "relation"]].itertuples()), {}),
        ([dict(zip(ROLES, row)) for row in AB], {}),
        (np.array(AB, object)[:, ::-1], {"columns": (2, 1, 0)}),
    ],
)
def test_labels(data, options):
    assert labelled(KGDataset.read(data, **options)) == AB


def test_integer_arrays_are_ids():
    dataset = KGDataset.read({"train": np.array([[10, 2, 9]], np.uint64), "test": np.zeros((0, 3), int)})
    assert (dataset.triples["train"].tolist(), dataset.triples["test"].shape) == ([[10, 2, 9]], (0, 3))
    assert (dataset.n_entity, dataset.n_relation_type, dataset.entity_dict) == (11, 3, None)


def test_tuples_of_integers_are_ids_unless_said_to_be_labels():
    assert KGDataset.read([(10, 2, 9)]).triples["train"].tolist() == [[10, 2, 9]]
    assert labelled(KGDataset.read([(10, 2, 9)], integers="labels")) == [("10", "2", "9")]
    assert KGDataset.read(np.array([[10, 9]]), columns=(1, 0)).triples["train"].tolist() == [[9, 0, 10]]


def test_an_index_may_mark_the_splits():
    frames = {"train": table(AB[:1]).to_pandas(), "test": table(AB[1:]).to_pandas()}
    assert KGDataset.read(pd.concat(frames, names=["split", None])).splits == {"train": 1, "test": 1}


def test_polars():
    polars = pytest.importorskip("polars")
    frame = polars.from_arrow(table(AB)).with_columns(polars.col("relation").cast(polars.Categorical))
    assert labelled(KGDataset.read(frame)) == AB


def test_splits_may_be_of_different_kinds(write):
    splits = {"train": table(AB[:1]), "test": write({"g.tsv": "b\ts\tc"}) / "g.tsv"}
    dataset = KGDataset.read(splits, new_relations=True)
    assert labelled(dataset) + labelled(dataset, "test") == AB


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (np.array([[0, 0, 0], [0, -1, 0]]), {}, ValueError, "row 2: the relation is -1"),
        (np.array([[2**63, 0, 0]], np.uint64), {}, ValueError, "row 1: the head is 9223372036854775808"),
        (np.zeros((2, 3)), {}, ValueError, "head column.*not double"),
        (np.zeros((3, 5), int), {}, ValueError, "Pass columns="),
        (np.zeros(3, int), {}, ValueError, r"shape is \[3\]"),
        (pd.DataFrame([*AB, ("a", "r", None)]), {}, ValueError, "row 3: the tail is null"),
        (pd.DataFrame([("a", "r", 1), ("a", "r", None)]), {}, ValueError, "row 2: the tail is null"),
        (table(AB)[:0], {}, ValueError, "no training triples"),
        ({"train": table(AB), "test": np.zeros((1, 3), int)}, {}, ValueError, "test data' holds ids, but"),
        (table(AB), {"header": True}, ValueError, "header=True does not apply"),
        (table(AB), {"format": "tsv"}, ValueError, "format='tsv' does not apply"),
        (set(AB), {}, TypeError, "must be a path.*not set"),
        (["a.tsv", "b.tsv"], {}, TypeError, "list of tuples, not of str.*glob"),
        ([*AB, ("a", "r")], {}, ValueError, "row 3: expected 3 fields, found 2"),
        ([], {}, ValueError, "no training triples"),
        (np.zeros((3, 2), int), {}, ValueError, "expected 3 columns, found 2"),
    ],
)
def test_refusals(data, options, error, message):
    with pytest.raises(error, match=message):
        KGDataset.read(data, **options)


def test_a_ray_dataset_keeps_its_order(cluster):
    data = pytest.importorskip("ray.data")
    rows = [(f"e{n}", "r", f"e{n + 1}") for n in range(40)]
    blocks = [table(rows[start : start + 10]) for start in range(0, 40, 10)]
    filtered = data.from_arrow(blocks).filter(lambda row: not 10 <= int(row[ROLES[0]][1:]) < 20)
    assert labelled(KGDataset.read(filtered)) == rows[:10] + rows[20:]
    assert not filtered.context.execution_options.preserve_order


class TestPyKeen:
    @pytest.fixture
    def factory(self):
        triples = pytest.importorskip("pykeen.triples")
        ids = {"entity_to_id": {"c": 0, "a": 1, "b": 2, "unused": 3}, "relation_to_id": {"s": 0, "r": 1}}
        return lambda rows, **more: triples.TriplesFactory.from_labeled_triples(np.array(rows), **{**ids, **more})

    @pytest.mark.parametrize("inverses", [False, True])
    def test_ids_are_kept(self, factory, inverses):
        dataset = KGDataset.read({"train": factory(AB, create_inverse_triples=inverses), "test": factory(AB[1:])})
        assert (labelled(dataset), labelled(dataset, "test")) == (AB, AB[1:])
        assert (dataset.entity_dict, dataset.relation_dict) == (["c", "a", "b", "unused"], ["s", "r"])

    def test_a_factory_without_labels(self, factory):
        dataset = KGDataset.read(factory(AB).to_core_triples_factory())
        assert (dataset.triples["train"].tolist(), dataset.n_entity) == ([[1, 1, 2], [2, 0, 0]], 4)

    def test_a_dataset_gives_its_splits(self, factory):
        from pykeen.datasets.base import EagerDataset

        dataset = KGDataset.read(EagerDataset(factory(AB), factory(AB[1:])))
        assert {part: labelled(dataset, part) for part in dataset.triples} == {"train": AB, "test": AB[1:]}

    def test_splits_must_share_their_ids(self, factory):
        with pytest.raises(ValueError, match="the same entity_to_id"):
            KGDataset.read({"train": factory(AB), "test": factory(AB, relation_to_id={"r": 0, "s": 1})})


class TestPyG:
    @pytest.fixture
    def read(self):
        torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.data")

        def read(num_nodes=9, **tensors):
            data = pyg.Data(num_nodes=num_nodes, **{key: torch.tensor(value) for key, value in tensors.items()})
            dataset = KGDataset.read(data)
            assert dataset.n_entity == num_nodes
            return {part: triples.tolist() for part, triples in dataset.triples.items()}

        return read

    def test_edges_with_and_without_types(self, read):
        assert read(edge_index=[[0, 4], [1, 2]], edge_type=[1, 0]) == {"train": [[0, 1, 1], [4, 0, 2]]}
        assert read(edge_index=[[0, 4], [1, 2]]) == {"train": [[0, 0, 1], [4, 0, 2]]}

    def test_masks_of_edges_are_splits_but_masks_of_nodes_are_not(self, read):
        masks = {"train_mask": [False, True], "val_mask": [True, False]}
        assert read(edge_index=[[0, 4], [1, 2]], **masks) == {"train": [[4, 0, 2]], "valid": [[0, 0, 1]]}
        assert read(2, edge_index=[[0], [1]], **masks) == {"train": [[0, 0, 1]]}

    def test_edges_by_split(self, read):
        train = {"train_edge_index": [[0], [1]], "train_edge_type": [2]}
        splits = read(edge_index=[[0, 1], [1, 0]], **train, test_edge_index=[[3], [4]], test_edge_type=[1])
        assert splits == {"train": [[0, 2, 1]], "test": [[3, 1, 4]]}

    def test_an_id_beyond_the_nodes_is_refused(self, read):
        with pytest.raises(ValueError, match="row 1: the tail is 9"):
            read(edge_index=[[0], [9]])

    def test_masks_under_other_names_and_of_integers(self, read):
        assert read(edge_index=[[0, 4], [1, 2]], test_edge_mask=[1, 0]) == {"train": [[4, 0, 2]], "test": [[0, 0, 1]]}

    def test_masks_that_could_be_of_nodes_or_of_edges_are_refused(self, read):
        with pytest.raises(ValueError, match="train_edge_mask"):
            read(2, edge_index=[[0, 1], [1, 0]], train_mask=[True, False])

    @pytest.mark.parametrize("options", [{}, {"split_labels": True}, {"key": "edge_type"}])
    def test_a_link_split_is_refused(self, options):
        torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric")
        pairs = torch.arange(0, 900, 7)
        data = pyg.data.Data(edge_index=torch.stack([pairs // 30, pairs % 30]), edge_type=pairs % 3, num_nodes=30)
        splits = dict(zip(["train", "valid", "test"], pyg.transforms.RandomLinkSplit(**options)(data)))
        for source in splits, splits["test"]:
            with pytest.raises(ValueError, match=r"from a link split.*split=\("):
                KGDataset.read(source)


@pytest.mark.parametrize("kind", ["list", "NumPy", "pandas"])
def test_a_header_in_the_first_row_is_followed_or_refused(kind):
    make = {"list": list, "NumPy": np.array, "pandas": pytest.importorskip("pandas").DataFrame}[kind]
    dataset = KGDataset.read(make([("head", "tail", "relation"), ("a", "b", "likes"), ("b", "c", "likes")]))
    assert (dataset.entity_dict, dataset.relation_dict) == (["a", "b", "c"], ["likes"])
    unknown = make([("head_name", "verb", "tail_name"), ("a", "likes", "b"), ("b", "likes", "c")])
    with pytest.raises(ValueError, match=r"row 1: .* may be a header.*columns=\(0, 1, 2\)"):
        KGDataset.read(unknown)
    assert KGDataset.read(unknown, columns=(0, 1, 2)).n_relation_type == 2
    assert KGDataset.read(make([("head", "faces", "tail"), ("eye", "faces", "sky")])).n_entity == 4


def test_ids_with_the_relation_last_are_refused():
    rows = np.random.default_rng(0).integers([200, 200, 5], size=(1000, 3))
    with pytest.raises(ValueError, match=r"relation is last, pass columns=\(0, 2, 1\)"):
        KGDataset.read(rows)
    assert KGDataset.read(rows, columns=(0, 2, 1)).n_relation_type == 5
    assert KGDataset.read(rows, columns=(0, 1, 2)).n_relation_type == 200
