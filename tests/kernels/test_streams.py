"""The generator and the draws: published and pinned values, and the kernels against the reference."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plain_streams
from raykg.kernels.streams import STREAM_VERSION, derive_key, draw, fill_words, new_scratch

OFTEN_REJECTED = 3 * 2**29 + 1  # a quarter of all words are unfair to this count
SOMETIMES_REJECTED = 2**26 + 1  # one word in 64, so that whole tiles pass and fail in turn

streams = st.tuples(st.integers(-(2**63), 2**63 - 1), *[st.integers(0, 2**32 - 1)] * 3)


@numba.njit  # not cached, so that it sees any change to the code that it inlines
def words_from(stream, counter):
    words = new_scratch()
    fill_words(words, 128, stream, counter)
    return words[:128]


def drawn(stream, first, width, lows, counts):
    """With a guard on either side, since kernels check no bounds."""
    guarded = np.full(width * len(counts) + 2, -7, np.int32)
    draw(
        guarded[1:-1], stream, first, width, np.array(lows, np.int32), np.array(counts, np.int32), np.empty(2048, "u4")
    )
    assert guarded[0] == guarded[-1] == -7
    return guarded[1:-1].tolist()


@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [
        ("0 0 0 0", "0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
        ("ffffffff " * 4, "ffffffff " * 2, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "4dfccaba 190a87f0 c47362ba b6b5242a"),
    ],
)
def test_philox_gives_random123s_known_answers(counter, key, output):
    counter, key, output = (tuple(int(word, 16) for word in text.split()) for text in (counter, key, output))
    key = int(np.array(key, "<u4").view("<i8")[0])
    assert plain_streams.philox(counter, key) == output
    assert tuple(words_from((key, *counter[1:]), counter[0])[:4]) == output


@given(streams, st.integers(0, 2**32 - 33))
def test_every_lane_of_a_tile_has_its_own_counter(stream, counter):
    assert words_from(stream, counter).tolist() == [plain_streams.word(stream, 4 * counter + w) for w in range(128)]


@given(
    streams,
    st.integers(0, 9) | st.integers(0, 2**32 - 4000),
    st.sampled_from([1, 2, 3, 63, 64, 65, 68, 255, 256, 257, 640]),
    st.lists(
        st.sampled_from([0, 1, 2, 3, 1000, 2**16, 2**30, SOMETIMES_REJECTED, OFTEN_REJECTED, 2**31 - 9]),
        min_size=1,
        max_size=5,
    ),
)
def test_draws_match_the_reference_wherever_reading_starts(stream, first, width, counts):
    lows = range(3, 3 + len(counts))
    expected = [
        low + (plain_streams.draw(stream, first + row * width + i, count) if count else 0)
        for row, (low, count) in enumerate(zip(lows, counts))
        for i in range(width)
    ]
    assert drawn(stream, first, width, lows, counts) == expected


def test_keys_tell_apart_tuples_that_add_up_or_read_alike():
    tuples = [("a", 0, 1), ("a", 1, 0), ("a", 1), ("a", 1, 11), ("a", 11, 1), ("a", 111), ("b", 0, 1), ("a", 2**64, 1)]
    keys = [derive_key(*parts) for parts in tuples]
    assert len(set(keys)) == len(keys)
    assert keys == [plain_streams.derive_key(*parts) for parts in tuples]
    assert derive_key("a", np.int64(1), np.int32(0)) == keys[1]


# Saved positions depend on the values below. If they must change, so must the version.


def test_keys_are_pinned():
    assert STREAM_VERSION == 1
    assert derive_key("negatives", 0, 0) == 6125018487611831226
    assert derive_key("shuffle", 2**70, 3) == 3876650855688003726


def test_draws_are_pinned():
    stream = -123456789, 1, 2, 3
    assert drawn(stream, 5, 4, [0, 100], [10, 1000]) == [7, 0, 3, 3, 245, 447, 240, 180]
    assert any(plain_streams.is_rejected(plain_streams.word(stream, number), OFTEN_REJECTED) for number in range(8))
    assert drawn(stream, 0, 8, [0], [OFTEN_REJECTED]) == [
        206644867,
        1395146822,
        746442861,
        46465264,
        549710051,
        1165147497,
        383683025,
        606865603,
    ]
