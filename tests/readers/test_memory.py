"""Data in memory, given in place of a path."""

import numpy as np
import pandas as pd
import pytest

from raykg.graph.dataset import KGDataset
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
        (np.array(AB, object)[:, ::-1], {"columns": (2, 1, 0)}),
    ],
)
def test_labels(data, options):
    assert labelled(KGDataset.read(data, **options)) == AB


def test_integer_arrays_are_ids():
    dataset = KGDataset.read({"train": np.array([[10, 2, 9]], np.uint64), "test": np.zeros((0, 3), int)})
    assert (dataset.triples["train"].tolist(), dataset.triples["test"].shape) == ([[10, 2, 9]], (0, 3))
    assert (dataset.n_entity, dataset.n_relation_type, dataset.entity_dict) == (11, 3, None)


def test_splits_may_be_of_different_kinds(write):
    dataset = KGDataset.read({"train": table(AB[:1]), "test": write({"g.tsv": "b\ts\tc"}) / "g.tsv"})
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
        (table(AB)[:0], {}, ValueError, "no training triples"),
        ({"train": table(AB), "test": np.zeros((1, 3), int)}, {}, ValueError, "test data' holds ids, but"),
        (table(AB), {"header": True}, ValueError, "header=True does not apply"),
        (table(AB), {"format": "tsv"}, ValueError, "format='tsv' does not apply"),
        (AB, {}, TypeError, "must be a path.*not list"),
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

    def test_splits_must_share_their_ids(self, factory):
        with pytest.raises(ValueError, match="the same entity_to_id"):
            KGDataset.read({"train": factory(AB), "test": factory(AB, relation_to_id={"r": 0, "s": 1})})
