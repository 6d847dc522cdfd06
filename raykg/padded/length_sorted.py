"""Batches of similar length for data that no actor holds: a torch batch sampler, and the same for a stream."""

from __future__ import annotations

import itertools
import numbers
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, List, TypeVar

import numpy as np
import torch
from torch.utils.data import Sampler

from raykg import checks
from raykg.caching import cached_property
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg.loading.state import Position, dump, load
from raykg.padded.schedule import narrowed, window_order
from raykg.ranks import distributed_rank

T = TypeVar("T")

_DRAWS_AT_ONCE = 1024


class LengthSortedBatchSampler(checks.FixedSettings, Sampler[List[int]]):
    """For a DataLoader's `batch_sampler`. Each iteration is the next epoch, claimed at its first `next()`.

    It shuffles the samples, sorts `read_ahead` batches of them at a time by length, and shuffles those batches.
    Ranks share the samples, get equally many batches, and meet similar lengths at each step.

    Args:
        lengths: Each sample's length.
        batch_size: Samples in a batch, on each rank.
        read_ahead: Batches, for each rank, whose samples are sorted together. More means less padding and less mixing.
        seed: For both shuffles. It must be the same on all ranks.
        shuffle: If false, neither samples nor batches are shuffled, and every epoch is the same.
        drop_last: Leave out what does not fill a batch on every rank. It is chosen before sorting, so it is not the
            longest.
        rank: Whose share to serve. By default, this process's in torch.distributed.
        world_size: How many ranks share the samples. It is needed if torch.distributed has several: pass their number
            under DistributedDataParallel, and 1 under Accelerate, which deals the batches itself.

    Attributes:
        epoch: The one that the next iteration runs.
    """

    _fixed = ("batch_size", "read_ahead", "seed", "shuffle", "drop_last", "rank", "world_size")

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        read_ahead: int,
        seed: int,
        shuffle: bool = True,
        drop_last: bool = False,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._lengths = _checked_lengths(lengths)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.read_ahead = checks.integer("read_ahead", read_ahead, 1)
        self.seed = checks.integer("seed", seed)
        self.shuffle = checks.flag("shuffle", shuffle)
        # To predict, Lightning rebuilds any batch sampler that has this attribute as if it were torch's, and fails.
        if checks.flag("drop_last", drop_last):
            self.drop_last = True
        if rank is not None and world_size is None:
            raise ValueError("rank needs world_size, the number of ranks that share the samples")
        self.world_size = None if world_size is None else checks.integer("world_size", world_size, 1)
        self.rank = None if rank is None else checks.integer("rank", rank, maximum=self._n_ranks() - 1)
        if self._n_served() < len(self) * self._n_ranks():
            raise ValueError(
                f"{len(self._lengths)} samples with batch_size={batch_size} cannot give each of {world_size} ranks "
                "equally many batches; raise batch_size, use fewer ranks, or pass drop_last=True"
            )
        self.epoch, self._first_step = 0, 0
        self._reached: tuple[int, int] | None = None  # the position of an iteration that has begun and not ended
        self._trainers_epoch: int | None = None
        self._trainer_is_late = False  # whether it sets each epoch only once the workers have begun it

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration run `epoch`. A loaded position in that same epoch is kept."""
        if checks.integer("epoch", epoch) != self.epoch:
            self.epoch, self._first_step = int(epoch), 0
        self._reached = None

    @property
    def sampler(self) -> Any:
        """Where Lightning and Accelerate look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self._follow_trainer)

    def _follow_trainer(self, epoch: int) -> None:
        self.set_epoch(epoch)
        self._trainers_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as JSON. It is the same on every rank."""
        position = Position(*self._reached or (self.epoch, self._first_step))
        if self._trainer_is_late and position.step == len(self):  # It would take the empty rest for the next epoch.
            position = Position(position.epoch + 1, 0)
        return dump(position, self._fingerprint())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from `state`. Other lengths or settings are a ValueError."""
        # An iteration that has handed out its last batch, but not ended, is one step past the last.
        self.epoch, self._first_step = load(state, self._fingerprint(), len(self) + 1)
        self._reached = None

    def _fingerprint(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("batch_size", "read_ahead", "seed", "shuffle")}
        return {**settings, "samples": self._n_served(), "lengths": self._digest, "world_size": self._n_ranks()}

    @cached_property
    def _digest(self) -> str:
        return digest(self._lengths)

    def _n_ranks(self) -> int:
        """Asked anew at each use, since the process group may start after the sampler is made."""
        if self.world_size is None and (running := distributed_rank().world_size) > 1:
            raise ValueError(
                f"torch.distributed has {running} ranks, so LengthSortedBatchSampler needs world_size. Pass "
                f"world_size={running} to give each rank its share, as DistributedDataParallel needs, or world_size=1 "
                "under Accelerate, which deals the batches itself"
            )
        return self.world_size or 1

    def _own_rank(self) -> int:
        if self.rank is not None or self._n_ranks() == 1:
            return self.rank or 0
        rank, running = distributed_rank()
        if running != self.world_size:
            raise ValueError(
                f"world_size={self.world_size} needs rank, since torch.distributed is not running with that many"
            )
        return rank

    def _n_served(self) -> int:
        """The samples in an epoch, over all ranks."""
        n = len(self._lengths)
        return n - n % (self.batch_size * self._n_ranks()) if getattr(self, "drop_last", False) else n

    def __len__(self) -> int:
        """The batches in an epoch, on each rank."""
        return -(-self._n_served() // (self.batch_size * self._n_ranks()))

    def __iter__(self) -> Iterator[list[int]]:
        self._reached = None
        return self._batches(self._own_rank(), self._n_ranks())

    def _batches(self, rank: int, n_ranks: int) -> Iterator[list[int]]:
        epoch, first_step = self.epoch, self._first_step
        self.epoch, self._first_step, self._trainers_epoch = epoch + 1, 0, None
        batches = itertools.chain.from_iterable(self._windows(epoch, rank, n_ranks))
        attributes = vars(self)  # The check on assignments would cost more than a batch does.
        for step, samples in enumerate(itertools.islice(batches, first_step, None), first_step + 1):
            attributes["_reached"] = epoch, step
            yield samples.tolist()
            if self._trainers_epoch is None:
                continue
            self._trainer_is_late = True
            if self._trainers_epoch != epoch:
                raise RuntimeError(
                    f"the trainer asked for epoch {self._trainers_epoch} after the DataLoader's workers had begun "
                    f"epoch {epoch}, as Lightning does when it resumes. Call the batch sampler's "
                    f"set_epoch({self._trainers_epoch}) before fit, or use num_workers=0"
                )
        self._reached = None

    def _windows(self, epoch: int, rank: int, n_ranks: int) -> Iterator[Iterable[Array]]:
        """The rank's batches, some at a time. The ranks take turns at each step's samples, in order of length."""
        end = self._n_served()
        per_step = self.batch_size * n_ranks
        # A last step with fewer samples than ranks borrows from the one before, so that no rank's batch is empty.
        last = end - n_ranks if 0 < end % per_step < n_ranks else end
        edges = sorted({*range(0, last, per_step * self.read_ahead), last, end})
        order, turns = (derive_key(purpose, self.seed, epoch) for purpose in ("samples", "window"))
        for window, (first, stop) in enumerate(zip(edges, edges[1:])):
            if self.shuffle:
                samples = permuted(order, np.zeros(1), len(self._lengths), first, stop - first)[0]
            else:
                samples = np.arange(first, stop)
            places = window_order(self._lengths.take(samples), per_step, turns if self.shuffle else None, window)
            own = samples.take(places[rank::n_ranks])
            n_whole = len(own) // self.batch_size
            if n_whole:
                yield own[: n_whole * self.batch_size].reshape(n_whole, -1)
            if len(own) % self.batch_size:
                yield [own[n_whole * self.batch_size :]]


def sorted_batches(
    iterable: Iterable[T],
    batch_size: int,
    read_ahead: int,
    key: Callable[[Any], float] = len,
    shuffle_buffer: int = 0,
    seed: int = 0,
) -> Iterator[list[T]]:
    """Reads `read_ahead` batches of a stream at a time, sorts them by `key`, and yields them in a shuffled order.

    With the default `key`, records such as dicts and (tokens, label) pairs are sorted by how many values their fields
    hold, and not by their number of fields. With a `shuffle_buffer`, samples first wait in a buffer of that size and
    leave it at random. Give each epoch its own `seed`.
    """
    batch_size, read_ahead = checks.integer("batch_size", batch_size, 1), checks.integer("read_ahead", read_ahead, 1)
    size = min(batch_size * read_ahead, sys.maxsize)
    seed, samples = checks.integer("seed", seed), iter(iterable)
    if not callable(key):
        raise TypeError(f"key must be a function that gives a sample's length, not {key!r}")
    if checks.integer("shuffle_buffer", shuffle_buffer):
        samples = _shuffled(samples, shuffle_buffer, np.random.default_rng(seed))
    turns = derive_key("window", seed)

    def batches_of(number: int, window: list[T]) -> list[list[T]]:
        order = window_order(_lengths(window) if key is len else _keys(window, key), batch_size, turns, number)
        window = np.fromiter(window, object, len(window)).take(order).tolist()
        return [window[start : start + batch_size] for start in range(0, len(window), batch_size)]

    windows = iter(lambda: list(itertools.islice(samples, size)), [])
    return (batch for number, window in enumerate(windows) for batch in batches_of(number, window))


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


def _lengths(window: list[Any]) -> Array:
    """The samples' lengths. Where `len` counts fields, or tells nothing, their values or else characters count."""
    try:
        lengths = np.fromiter(map(len, window), np.int64, len(window))
    except TypeError as error:
        raise TypeError(f"sorted_batches needs key, a function that gives a sample's length: {error}") from None
    if isinstance(window[0], Mapping) or (lengths == lengths[0]).all():
        for with_characters in (False, True):
            lengths = np.array([_n_values(sample, with_characters) for sample in window])
            if (lengths != lengths[0]).any():
                break
    return lengths


def _n_values(value: Any, with_characters: bool) -> int:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.numel() if isinstance(value, torch.Tensor) else value.size
    if isinstance(value, (str, bytes)):
        return len(value) if with_characters else 1
    if isinstance(value, list) and all(issubclass(kind, numbers.Number) for kind in set(map(type, value))):
        return len(value)
    if isinstance(value, Collection):
        return sum(
            _n_values(item, with_characters) for item in (value.values() if isinstance(value, Mapping) else value)
        )
    return 1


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
