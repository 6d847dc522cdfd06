"""Batches of similar length for data that no actor holds: a torch batch sampler, and the same for a stream."""

from __future__ import annotations

import itertools
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, List, TypeVar

import numpy as np
from torch.utils.data import Sampler

from raykg import checks
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg.kernels.windows import cut_window, narrowed

T = TypeVar("T")

_DRAWS_AT_ONCE = 1024


class LengthSortedBatchSampler(checks.FixedSettings, Sampler[List[int]]):
    """For a DataLoader's `batch_sampler`. Each iteration is the next epoch, claimed at its first `next()`.

    It shuffles the samples, sorts `read_ahead` batches of them at a time by length, and shuffles those batches.

    Args:
        lengths: Each sample's length.
        batch_size: Samples in a batch.
        read_ahead: Batches whose samples are sorted together. More means less padding, and less mixing.
        seed: For both shuffles.
        shuffle: If false, neither samples nor batches are shuffled, and every epoch is the same.
        drop_last: Leave out what does not fill a batch. It is chosen before sorting, so it is not the longest.

    Attributes:
        epoch: The one that the next iteration runs.
    """

    _fixed = ("batch_size", "read_ahead", "seed", "shuffle", "drop_last")

    def __init__(
        self, lengths: Any, batch_size: int, read_ahead: int, seed: int, shuffle: bool = True, drop_last: bool = False
    ) -> None:
        self._lengths = _checked_lengths(lengths)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.read_ahead = checks.integer("read_ahead", read_ahead, 1)
        self.seed = checks.integer("seed", seed)
        self.shuffle, self.drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`."""
        self.epoch = checks.integer("epoch", epoch)

    def __len__(self) -> int:
        n_whole, left_over = divmod(len(self._lengths), self.batch_size)
        return n_whole + bool(left_over and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        n, size = len(self._lengths), self.batch_size * self.read_ahead
        end = min(len(self) * self.batch_size, n)
        order, turns = (derive_key(purpose, self.seed, epoch) for purpose in ("samples", "window"))
        for window, first in enumerate(range(0, end, size)):
            count = min(size, end - first)
            samples = (
                permuted(order, np.zeros(1), n, first, count)[0] if self.shuffle else np.arange(first, first + count)
            )
            for places in cut_window(self._lengths[samples], self.batch_size, turns if self.shuffle else None, window):
                yield samples[places].tolist()


def sorted_batches(
    iterable: Iterable[T],
    batch_size: int,
    read_ahead: int,
    key: Callable[[Any], float] = len,
    shuffle_buffer: int = 0,
    seed: int = 0,
) -> Iterator[list[T]]:
    """Reads `read_ahead` batches of a stream at a time, sorts them by `key`, and yields them in a shuffled order.

    With a `shuffle_buffer`, samples first wait in a buffer of that size and leave it at random. Give each epoch
    its own `seed`.
    """
    batch_size, read_ahead = checks.integer("batch_size", batch_size, 1), checks.integer("read_ahead", read_ahead, 1)
    size = min(batch_size * read_ahead, sys.maxsize)
    seed, samples = checks.integer("seed", seed), iter(iterable)
    if not callable(key):
        raise TypeError(f"key must be a function that gives a sample's length, not {key!r}")
    if checks.integer("shuffle_buffer", shuffle_buffer):
        samples = _shuffled(samples, shuffle_buffer, np.random.default_rng(seed))
    windows = iter(lambda: list(itertools.islice(samples, size)), [])
    return (
        [window[place] for place in places.tolist()]
        for number, window in enumerate(windows)
        for places in cut_window(_keys(window, key), batch_size, derive_key("window", seed), number)
    )


def _checked_lengths(lengths: Any) -> Array:
    fix = "pass [len(sample) for sample in dataset]"
    try:
        array = np.array(lengths)
    except (ValueError, TypeError, RuntimeError):  # NumPy and torch have many ways to refuse uneven samples
        raise TypeError(f"lengths must be one integer for each sample, not the samples themselves; {fix}") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"lengths must be one integer for each sample, not {array.dtype} {list(array.shape)}; {fix}")
    if array.min(initial=0) < 0:
        raise ValueError(f"lengths must be at least 0, but sample {array.argmin()} has {array.min()}; {fix}")
    return narrowed(array)


def _keys(window: list[Any], key: Callable[[Any], float]) -> Array:
    given = [key(sample) for sample in window]
    try:
        keys = np.array(given)
    except ValueError:  # sequences of uneven lengths
        keys = np.array(None)
    if keys.ndim != 1 or keys.dtype.kind not in "iufb":
        raise TypeError(f"key must give one number for each sample, not {reprlib.repr(given)}")
    return keys


def _shuffled(samples: Iterator[T], size: int, rng: np.random.Generator) -> Iterator[T]:
    waiting = list(itertools.islice(samples, size))
    places = itertools.chain.from_iterable(rng.integers(size, size=_DRAWS_AT_ONCE).tolist() for _ in itertools.count())
    for sample, place in zip(samples, places):
        yield waiting[place]
        waiting[place] = sample
    yield from (waiting[place] for place in rng.permutation(len(waiting)))
