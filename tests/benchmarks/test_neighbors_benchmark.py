"""The neighbourhood benchmark. To test its peer too, set PYG_PYTHON to a Python that has PyG and pyg-lib."""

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


@pytest.mark.usefixtures("cluster")
def test_without_pyg_it_measures_the_growth():
    (growth,) = neighbors.run(Scale(SMALLEST))
    assert numbers(growth, "Triples") == [20_000, 200_000, 200_000]
    assert min(numbers(growth, "Edges of the largest hub")[1:]) >= 10_000
    assert numbers(growth, "Adjacency, bytes a triple") == [24.6, 24.1, 24.6]


@pytest.mark.skipif("PYG_PYTHON" not in os.environ, reason="set PYG_PYTHON to a Python that has PyG and pyg-lib")
@pytest.mark.usefixtures("cluster")
def test_pyg_samples_about_as_many_edges():
    comparison = next(neighbors.run(Scale(0.05), Path(os.environ["PYG_PYTHON"])))
    ours, *others = numbers(comparison, "Edges a batch")
    assert others == pytest.approx([ours] * 4, rel=0.03)
