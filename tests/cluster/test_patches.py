"""What an actor on another node sends in place of writing to the ring."""

import numpy as np
import pytest

from raykg_actors.ring import Packed, Patch, Stripes

REGIONS = {"a slice": np.s_[:, 1:3], "stripes": Stripes(np.array([1, 5]), np.array([3, 7]))}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    ("dtype", "value", "bytes_sent"),
    [
        ("int32", 255, 1),
        ("int32", 256, 2),
        ("int32", 65_535, 2),
        ("int32", 65_536, 4),
        ("int32", -1, 4),
        ("int64", 2**32 - 1, 4),
        ("int64", 2**32, 8),
        ("int64", -(2**63), 8),
        ("int8", -1, 1),
        ("float32", 1.5, 4),
        ("bool", True, 1),
    ],
)
def test_values_arrive_unchanged_in_as_few_bytes_as_hold_them(region, dtype, value, bytes_sent):
    written = np.array([[0, 1, value, 0], [0, value, 1, 0]], dtype)
    wanted, received = written.copy(), np.zeros_like(written)
    patch = Patch.cut({"field": written}, "field", REGIONS[region])
    written[...] = 0  # the actor goes on to the next slot
    patch.paste({"field": received})
    np.testing.assert_array_equal(received, wanted, strict=True)
    assert patch.values.nbytes == 4 * bytes_sent


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("bool", 1), *(("int32", bits) for bits in range(1, 33)), *(("int64", bits) for bits in (20, 33, 63, 64))],
)
def test_a_large_region_takes_only_the_bits_of_its_largest_value(dtype, bits):
    written = np.random.default_rng(bits).integers(1 << bits, size=(7, 2, 10_001), dtype=np.uint64).astype(dtype)
    received = np.zeros_like(written)
    patch = Patch.cut({"field": written}, "field", np.s_[:, 1])
    patch.paste({"field": received})
    written[:, 0] = 0
    np.testing.assert_array_equal(received, written, strict=True)
    sent = patch.values.words if isinstance(patch.values, Packed) else patch.values
    assert 8 * sent.nbytes / 70_007 == pytest.approx(bits, rel=0.001)
