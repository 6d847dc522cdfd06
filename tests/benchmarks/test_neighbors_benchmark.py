"""The neighbourhood benchmark. To test its peer too, set PYG_PYTHON to a Python that has PyG and pyg-lib."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks import neighbors
from benchmarks.harness.graphs import Size
from benchmarks.harness.scale import SMALLEST, Scale


def numbers(table, title):
    return [float(row[title].replace(",", "")) for row in table.rows]


def test_the_hub_has_the_edges_that_were_asked_for():
    graph = neighbors.graph_with_hub(Size(1000, 5, 10_000), n_edge=6000)
    assert np.bincount(graph.triples["train"][:, 2]).max() == 6000


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_without_pyg_it_measures_the_growth():
    rules, growth, past = neighbors.run(Scale(SMALLEST))
    assert min(numbers(rules, "Batches a second")) > 0
    assert numbers(growth, "Triples") == [20_000, 200_000, 200_000]
    assert min(numbers(growth, "Edges of the largest hub")[1:]) >= 10_000
    assert numbers(growth, "Index, bytes a triple") == [24.6, 24.1, 24.6]
    assert numbers(past, "Index, bytes a triple") == [40.6, 40.6, 40.1, 40.1, 40.6, 40.6]


@pytest.mark.skipif("PYG_PYTHON" not in os.environ, reason="set PYG_PYTHON to a Python that has PyG and pyg-lib")
@pytest.mark.usefixtures("cluster")
def test_pyg_samples_about_as_many_edges():
    _, comparison, past = itertools.islice(neighbors.run(Scale(0.05), Path(os.environ["PYG_PYTHON"])), 3)
    ours, *others = numbers(comparison, "Edges a batch")
    assert others == pytest.approx([ours] * 4, rel=0.03)
    # PyG keeps the subgraphs of a row's head and tail together, as raykg does those of one time.
    for ours, *others in np.reshape(numbers(past, "Edges a batch"), (2, 3)):
        assert others == pytest.approx([ours] * 2, rel=0.05)
