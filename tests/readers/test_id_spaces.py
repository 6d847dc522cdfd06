"""Heads and tails that are numbered apart."""

import numpy as np
import pytest

from raykg import KGDataset, prepare
from readers.graphs import delimited, json_lines, labelled, parquet, table

ROWS = [(n % 3, n % 4, n) for n in range(12)]
SPACED = [(f"user:{user}", "edge", f"item:{item}") for user, item, _ in ROWS]
SPACES = ("user", "item")


@pytest.mark.parametrize(
    "names", [("user_id", "movieId"), ("user", "item"), ("userid", "itemid"), ("src_user", "dst_ad")]
)
@pytest.mark.parametrize("name", ["g.csv", "g.parquet", "g.jsonl", "memory"])
def test_overlapping_numbers_of_different_kinds_need_the_option(write, name, names):
    header = (*names, "time")
    data = table(ROWS, header)
    files = {"g.csv": delimited([header, *ROWS], ","), "g.parquet": parquet(data), "g.jsonl": json_lines(ROWS, header)}
    source = write(files) / name if name in files else data
    with pytest.raises(ValueError, match=r"id_spaces=\('user', .*id_spaces=False"):
        KGDataset.read(source, columns=names)
    dataset = KGDataset.read(source, columns=names, id_spaces=SPACES, extra=["time"])
    assert (labelled(dataset), dataset.type_offsets) == (SPACED, {"item": 0, "user": 4})
    assert dataset.extra["train"]["time"].tolist() == list(range(12))
    assert KGDataset.read(source, columns=names, id_spaces=False).n_entity == 4


@pytest.mark.parametrize(
    "names", [("source_id", "target_id"), ("user1", "user2"), ("fromNodeId", "toNodeId"), ("u", "v")]
)
def test_the_ends_of_an_edge_are_one_space(names):
    assert KGDataset.read(table(ROWS, (*names, "time")), columns=names).n_entity == 4


def test_numbers_that_do_not_overlap_need_no_option():
    assert KGDataset.read(table([(1, 7), (2, 7)], SPACES), columns=SPACES).entity_dict == ["1", "2", "7"]


def test_types_from_elsewhere_come_before_the_spaces():
    types = {"user:1": "person", "item:1": "film"}
    assert KGDataset.read([("1", "1")], id_spaces=SPACES, entity_types=types).type_offsets == {"film": 0, "person": 1}


def test_an_array_of_ids_must_be_declared_labels():
    with pytest.raises(ValueError, match="integers='labels'"):
        KGDataset.read(np.array(ROWS), id_spaces=SPACES)
    assert labelled(KGDataset.read(np.array(ROWS), columns=(0, 1), id_spaces=SPACES, integers="labels")) == SPACED


def test_prepare_keeps_the_spaces_apart(cluster, write, tmp_path):
    path = write({"g.tsv": delimited(row[:2] for row in ROWS)}) / "g.tsv"
    store = prepare(path, tmp_path / "store", 2, id_spaces=SPACES)
    assert (store.type_offsets, store.n_entity) == ({"item": 0, "user": 4}, 7)
