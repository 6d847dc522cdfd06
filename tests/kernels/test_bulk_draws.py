import numpy as np
import pytest

import chi_square
from plain_streams import philox
from raykg.kernels.bulk_draws import draw_from_pools, draw_uniform

KEY = -0x1234_5678_9ABC_DEF


class Stream:
    """The definition in docs/random-streams.md, on NumPy's own SFC64."""

    def __init__(self, key, number):
        words = [word for counter in range(18) for word in philox((counter, 0, 0, number), key)]
        state = np.array(words, np.uint32).view(np.uint64)
        self.generators = [np.random.SFC64() for _ in range(9)]
        for generator, its_state in zip(self.generators, [*state[:32].reshape(4, 8).T, state[32:]]):
            generator.state = {**generator.state, "state": {"state": its_state}}

    def draw(self, n, count):
        words = []
        while len(words) < n:
            words += [part for each in self.generators[:8] for part in divmod(each.random_raw(), 2**32)[::-1]]
        draws = []
        for word in words[:n]:
            while word * count % 2**32 < 2**32 % count:
                word = self.generators[8].random_raw() >> 32
            draws.append(word * count >> 32)
        return draws


def drawn(n, count, numbers, dtype=np.int32, key=KEY):
    out = np.empty((len(numbers), n), dtype)
    draw_uniform(out, key, np.array(numbers), count)
    return out


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [1, 7, 1_000_003, 1_500_000_001, 2**31 - 1])
@pytest.mark.parametrize("n", [1, 16, 45, 256, 600])
def test_draws_follow_the_definition(n, count, dtype):
    assert drawn(n, count, [0, 77], dtype).tolist() == [Stream(KEY, number).draw(n, count) for number in (0, 77)]


def test_each_row_of_a_pool_takes_whole_rounds():
    starts, counts, members = np.array([[0, 5, 2]]), np.array([[5, 95, 1]]), np.arange(100, 200, dtype=np.int32)
    out, stream = np.empty((1, 3, 20), np.int64), Stream(KEY, 3)
    draw_from_pools(out, KEY, np.array([3]), starts, counts, members)
    assert out[0].tolist() == [[100 + s + d for d in stream.draw(20, c)] for s, c in zip([0, 5, 2], [5, 95, 1])]


def test_a_count_that_rejects_many_words_is_still_uniform():
    count = 3 * 2**29  # without rejection, a third of the values would come 1.5 times as often as they should
    draws = drawn(100_000, count, [0])
    assert chi_square.fit(draws % 3, np.ones(3)) > chi_square.PLAUSIBLE
    assert chi_square.fit(draws // (count // 64), np.ones(64)) > chi_square.PLAUSIBLE


@pytest.mark.parametrize("lag", [1, 2, 16, 32])
def test_draws_of_one_stream_are_independent(lag):
    first, second = drawn(2 * lag * (40_000 // lag), 16, [5]).reshape(-1, 2, lag).swapaxes(0, 1)
    assert chi_square.independence(first, second, np.ones(16)) > chi_square.PLAUSIBLE


def test_the_first_draws_of_neighbouring_streams_are_independent():
    draws, others = drawn(32, 16, range(2000)), drawn(32, 16, range(2000), key=KEY + 1)
    assert chi_square.independence(draws[::2], draws[1::2], np.ones(16)) > chi_square.PLAUSIBLE
    assert chi_square.independence(draws, others, np.ones(16)) > chi_square.PLAUSIBLE
