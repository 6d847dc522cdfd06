import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from raykg.ids.hashing import hash_labels, hash_triples, mix, spread


@given(st.lists(st.text(max_size=20), min_size=1))
def test_a_labels_hash_depends_on_it_alone(labels):
    together = hash_labels(pa.array(["before", *labels, "after"]).slice(1, len(labels))).tolist()
    assert together == [hash_labels(pa.array([label]))[0] for label in labels]
    assert len(set(together)) == len(set(labels))


def test_labels_that_differ_only_in_the_middle_spread_evenly():
    labels = pa.array([f"<http://example.org/entity/{i}/statement/value>" for i in range(16_000)])
    counts = np.bincount(spread(hash_labels(labels), 16))
    assert len(counts) == 16
    assert 850 < counts.min() <= counts.max() < 1150


def test_the_hashes_behind_seeded_splits_never_change():
    assert mix(np.array([0x9E3779B97F4A7C15], np.uint64)).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first output
    assert hash_triples(np.array([[1, 2, 3]], np.int32), 7).tolist() == [15050065854941377686]
