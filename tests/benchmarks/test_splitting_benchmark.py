"""The splitting benchmark, at its smallest scale."""

import sys

import pytest

from benchmarks import splitting
from benchmarks.harness.scale import SMALLEST, Scale


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
def test_it_measures_each_way_at_two_sizes():
    (table,) = splitting.run(Scale(SMALLEST))
    found = [(row["Triples to split"], row["Split"]) for row in table.rows]
    assert found == [(size, way) for size in ("16,109", "161,092") for way in splitting.WAYS.values()]
    assert all(float(row["Seconds"]) > 0 for row in table.rows)
    assert float(table.rows[-1]["Added peak, MB"]) > 0
