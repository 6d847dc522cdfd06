"""The hash table of labels, against Arrow's."""

import numpy as np
import pyarrow as pa
import pytest

from raykg.kernels import distinct


@pytest.mark.parametrize("run", [1, 7, 100, 1 << 15])
@pytest.mark.parametrize("longest", [1, 9, 40])
def test_it_numbers_labels_as_they_first_appear(monkeypatch, run, longest):
    monkeypatch.setattr(distinct, "_RUN", run)
    rng = np.random.default_rng(0)
    # With few letters, and a zero among them, many labels differ only in one byte or in their length.
    labels = [
        "".join("a\0é"[n] for n in rng.choice(3, rng.integers(longest + 1), p=[0.9, 0.05, 0.05])) for _ in range(900)
    ]
    array = pa.array(labels, pa.large_string())
    column = pa.chunked_array([array[3:500], array[:0], pa.array([""], array.type), array[400:], array])
    table = distinct.LabelTable()
    places, found = np.append(table.add(column[:700]), table.add(column[700:])), table.labels()
    expected = column.combine_chunks().dictionary_encode()
    assert found.equals(expected.dictionary)
    assert places.tolist() == expected.indices.to_pylist()
