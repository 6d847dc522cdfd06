"""The benchmark of a whole epoch. To test PyTorch-BigGraph too, set PBG_PYTHON to a Python that has torchbiggraph."""

import math
import os
from pathlib import Path

import pytest

from benchmarks import epoch
from benchmarks.harness.graphs import Size, skewed_graph
from benchmarks.harness.scale import Scale

UNTRAINED = math.log(epoch.N_NEGATIVE + 1)


def test_raykg_learns():
    _, loss = epoch.raykg_epoch(skewed_graph(Size(3000, 5, 8192)), 1024)
    assert 0 < loss < UNTRAINED - 0.5


@pytest.mark.slow
def test_pykeen_learns():
    pytest.importorskip("pykeen")
    _, loss = epoch.pykeen_part(skewed_graph(Size(1000, 5, 256)), 64, n_rows=256)
    assert 0 < loss < UNTRAINED - 0.5


@pytest.mark.slow
@pytest.mark.skipif("PBG_PYTHON" not in os.environ, reason="set PBG_PYTHON to a Python that has torchbiggraph")
def test_all_three_learn():
    pytest.importorskip("pykeen")
    rows = epoch.run(Scale(0.01), Path(os.environ["PBG_PYTHON"])).rows
    assert len(rows) == 3
    assert all(0 < float(row["Loss, second time"]) < UNTRAINED - 0.5 for row in rows)
