"""The fast steps of numbering labels, against the obvious ones."""

import numpy as np
import pyarrow as pa
import pytest

import raykg
from raykg.ids import numbering
from raykg.ingest.in_memory import MemoryDriver


@pytest.mark.parametrize("shared", ["", "http://example.org/é"])
@pytest.mark.parametrize("longest", [0, 3, 12])
def test_labels_sort_by_their_bytes(shared, longest):
    rng = np.random.default_rng(0)
    ends = ("".join("a\0é"[n] for n in rng.choice(3, rng.integers(longest + 1), p=[0.8, 0.1, 0.1])) for _ in range(500))
    labels = [shared + end for end in dict.fromkeys(ends)]
    order = numbering.label_order(pa.array(["cut off", *labels], pa.large_string())[1:])
    assert [labels[at] for at in order] == sorted(labels, key=str.encode)


def test_long_columns_give_the_graph_that_short_ones_do(monkeypatch):
    ids = np.random.default_rng(0).integers(0, [90, 4, 90, 5], size=(700, 4))
    rows = [
        (f"e{h}", f"r{r}", f"e{t}", f"t{h % 3}", f"t{t % 3}", ["1", " 2.5", "n/a", "", "+3"][w]) for h, r, t, w in ids
    ]
    options = {"type_columns": (3, 4), "extra": {"weight": 5}, "drop_duplicates": True}
    expected = raykg.KGDataset.read(rows, **options)
    for name in ("_SOME_ROWS", "_MANY_ROWS"):
        monkeypatch.setattr(numbering, name, 300)
    monkeypatch.setattr(MemoryDriver, "task_bytes", 10_000)
    graph = raykg.KGDataset.read(rows, **options)
    assert (graph.entity_dict, graph.type_offsets) == (expected.entity_dict, expected.type_offsets)
    np.testing.assert_array_equal(graph.triples["train"], expected.triples["train"])
    np.testing.assert_array_equal(graph.extra["train"]["weight"], expected.extra["train"]["weight"])
