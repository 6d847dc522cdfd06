"""Running a user's `sample_triples` or negative sampler in the consumer: what it is given, and checks on its result."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, List, NamedTuple

import numpy as np

from raykg import checks
from raykg.bess.draws import USER_NEGATIVE_MASK, USER_NEGATIVES, UserDraws
from raykg.bess.layout import USER_POSITIONS, Grid
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.streams import derive_key
from raykg_actors.hosts import Rank, Run


class StepIndices(List[int]):
    """A list that knows its step, so that the step's batch is the same in whichever process it is made.

    A plain list counts as step 0 of an epoch of its own, numbered by the list's contents.
    """

    rank = Rank()
    """Whose shards the batch is to have."""

    def __init__(self, positions: Iterable[int], epoch: int, step: int, shuffle: bool, plain: bool = False) -> None:
        super().__init__(positions)
        self.epoch, self.step, self.shuffle, self.plain = epoch, step, shuffle, plain

    @classmethod
    def of(cls, idx: Iterable[int]) -> StepIndices:
        """Returns `idx` if it knows its step, and otherwise numbers it by its contents."""
        if isinstance(idx, StepIndices):
            return idx
        positions = np.asarray(idx).reshape(-1)
        if positions.dtype.kind not in "iu":
            raise TypeError(f"idx must be a list of integer positions, not of {positions.dtype}")
        return cls(positions.tolist(), -abs(derive_key(digest(positions.astype(np.int64)))) - 1, 0, False, plain=True)


class Epoch(NamedTuple):
    """How a sampler's epoch is cut into steps."""

    n_steps: int
    step_size: int | None
    """The positions in a step's list. None if the list is only the step's number."""
    seed: int

    def indices(self, epoch: int, step: int, shuffle: bool) -> StepIndices:
        """The list that `sample_triples` is given for a step."""
        size = self.step_size
        if size is None:
            return StepIndices([step], epoch, step, shuffle)
        if not shuffle:
            return StepIndices(range(step * size, (step + 1) * size), epoch, step, shuffle)
        key = derive_key("positions", self.seed, epoch)
        positions = permuted(key, np.zeros(1), self.n_steps * size, step * size, size)
        return StepIndices(positions[0].tolist(), epoch, step, shuffle)


class _Step(NamedTuple):
    numbers: tuple[int, ...]
    generators: dict[int, tuple[Any, np.random.Generator]]
    """By each sampler's id, with the sampler itself, so that the id stays its own."""


_RUNNING: ContextVar[_Step | None] = ContextVar("raykg step", default=None)


def keyed_rng(purpose: str, *numbers: int) -> np.random.Generator:
    """A new generator that depends on its arguments alone."""
    return np.random.default_rng(derive_key(purpose, *numbers) % 2**64)


@contextlib.contextmanager
def making_step(*numbers: int) -> Iterator[None]:
    """Inside this block, every sampler that this thread uses has a generator of its own, keyed by `numbers`."""
    token = _RUNNING.set(_Step(numbers, {}))
    try:
        yield
    finally:
        _RUNNING.reset(token)


class StepRng:
    """The `rng` attribute. Outside `making_step` it is an ordinary one.

    Samplers that a user's sampler calls are told apart by their seeds and by the order in which they are first used.
    """

    def __get__(self, sampler: Any, owner: type | None = None) -> np.random.Generator:
        step = _RUNNING.get()
        if sampler is None:
            return self  # type: ignore[return-value]
        if step is None:
            if "rng" not in vars(sampler):
                self.__set__(sampler, np.random.default_rng(sampler.seed))
            return vars(sampler)["rng"]  # type: ignore[no-any-return]
        if id(sampler) not in step.generators:
            self.__set__(sampler, keyed_rng("inner sampler", sampler.seed, len(step.generators), *step.numbers))
        return step.generators[id(sampler)][1]

    def __set__(self, sampler: Any, generator: np.random.Generator) -> None:
        step = _RUNNING.get()
        if step is None:
            vars(sampler)["rng"] = generator
        else:
            step.generators[id(sampler)] = sampler, generator


_TAKEN_NAMES = (
    *("head", "relation", "tail", "triple_idx", "triple_weight", "corrupt_head"),
    *("negative", "negative_mask", "negative_sort_idx"),
)


class UserCode:
    """Gives `Run.user_results`: the positives of a batch `sampler` if `picks` is set, and the ids of `negatives`.

    That is the user's negative sampler, or None. `without_data` gives the copy of `sampler` for a loader's handle.
    """

    def __init__(
        self,
        sampler: Any,
        without_data: Callable[[], Any],
        epoch: Epoch,
        grid: Grid,
        picks: bool,
        negatives: Any,
    ) -> None:
        self._sampler, self._epoch, self._grid, self._picks, self._negatives = sampler, epoch, grid, picks, negatives
        self._without_data: Callable[[], Any] | None = without_data
        # Views in several threads share their samplers. A forked child must not wait for its parent's threads.
        self._locks: dict[int, threading.RLock] = {}
        if negatives is not None:
            checks.integer(f"the seed of {type(negatives).__name__}", negatives.seed)
        for option in ("mask_on_gather", "return_sort_idx"):
            if getattr(negatives, option, False):
                raise ValueError(f"{type(negatives).__name__} overrides __call__, so it cannot have {option}")
        self._shard_counts = sampler.partitioned_triple_set.sharding.shard_counts
        self._shapes: dict[str, tuple[int, ...]] = {}
        first, again = (self.step(epoch.indices(0, 0, True)) for _ in range(2))
        for name in first.keys() | again.keys():
            if name not in first or name not in again or not np.array_equal(first[name], again[name]):
                culprit = f"{type(negatives).__name__}.__call__" if name.startswith("_negative") else "sample_triples"
                raise ValueError(
                    f"{culprit} gave two different results for the same step. Every rank repeats it, so it must be "
                    "pure: keep no state between calls, and draw random numbers only from self.rng"
                )
        self._shapes = {name: array.shape for name, array in first.items()}
        self.step_bytes = sum(array.nbytes for array in first.values())
        # The code's own settings are unknown, so what it does at the first step stands for them.
        self.fingerprint = digest(*(first[name] for name in sorted(first)))

    @property
    def masks(self) -> list[str]:
        """The names of the masks that `sample_triples` returns."""
        return [name for name in self._shapes if not name.startswith("_")]

    @property
    def draws(self) -> UserDraws | None:
        """How actors read the user's negatives, or None if the negatives are built in."""
        if self._negatives is None:
            return None
        flat = self._negatives.flat_negative_format
        return UserDraws(self._shapes[USER_NEGATIVES][-1], flat, USER_NEGATIVE_MASK in self._shapes)

    def __call__(self, run: Run) -> dict[str, Array]:
        steps = [self.step(self._epoch.indices(run.epoch, run.step + i, run.shuffle)) for i in range(run.n_steps)]
        return {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}

    def step(self, idx: StepIndices) -> dict[str, Array]:
        """Runs the user's code for one step. It raises a ValueError that says what is wrong with a bad result."""
        seeds = self._sampler.seed, 0 if self._negatives is None else self._negatives.seed
        with self._locks.setdefault(os.getpid(), threading.RLock()), making_step(*seeds, idx.epoch, idx.step):
            return self._step(idx)

    def _step(self, idx: StepIndices) -> dict[str, Array]:
        sampler = self._sampler
        sampler.rng = keyed_rng("sample_triples", sampler.seed, idx.epoch, idx.step)
        rows, results = checked_picks(sampler, sampler.sample_triples(idx))
        if not self._picks:
            results = {}
        if self._negatives is not None:
            self._negatives.rng = keyed_rng("negative sampler", self._negatives.seed, idx.epoch, idx.step)
            results.update(self._checked_negatives(self._negatives, self._negatives(rows)))
        shapes = {name: array.shape for name, array in results.items()}
        if self._shapes and shapes != self._shapes:
            raise ValueError(
                f"every step needs the same fields and shapes, but step {idx.step} has {shapes}, not {self._shapes}"
            )
        return results

    def _checked_negatives(self, negatives: Any, result: Any) -> dict[str, Array]:
        who, grid = type(negatives).__name__, self._grid
        if not isinstance(result, Mapping) or set(result) - {"negative_mask"} != {"negative_entities"}:
            found = list(result) if isinstance(result, Mapping) else type(result).__name__
            raise ValueError(
                f"{who} must return a dict of negative_entities, and optionally negative_mask, not {found}"
            )
        front = self._sampler.batches_per_step, grid.n_shard
        rows = grid.negative_rows(negatives.flat_negative_format)
        shape = (*front, grid.n_shard, rows, "negative")
        ids = checks.ids(f"{who}'s negative_entities", result["negative_entities"], shape, checks.MAX_ID)
        checks.integer(f"the last axis of {who}'s negative_entities", ids.shape[-1], 1)
        limits = self._shard_counts[:, None, None, None]
        # A masked id past its shard's end would become a padding id, which no table of the global layout has.
        results = {USER_NEGATIVES: np.where(ids < limits, ids, np.int32(0))}
        if "negative_mask" in result:
            mask = _checked_mask("negative_mask", result["negative_mask"], (*front, rows, grid.n_shard, ids.shape[-1]))
            usable = mask.transpose((0, 1, 3, 2, 4) if negatives.local_sampling else (0, 3, 1, 2, 4))
            results[USER_NEGATIVE_MASK], limits = usable.copy(), np.where(usable, limits, self._shard_counts.max())
        if (ids >= limits).any():
            place = tuple(np.argwhere(ids >= limits)[0])
            raise ValueError(
                f"{who} gave id {ids[place]} for shard {place[1]}, which has {self._shard_counts[place[1]]} entities; "
                "negative_entities must be local to the source shard"
            )
        return results

    def __getstate__(self) -> dict[str, Any]:
        sampler = self._without_data() if self._without_data else self._sampler
        return {**vars(self), "_sampler": sampler, "_without_data": None, "_locks": {}}


def checked_picks(sampler: Any, result: Any) -> tuple[Array, dict[str, Array]]:
    """From what `sample_triples` returned: the rows of the step's triples, and what actors need to gather them."""
    if not isinstance(result, Mapping) or "sample_idx" not in result:
        raise ValueError("sample_triples must return a dict with sample_idx, and optionally masks")
    counts, offsets = sampler.triple_counts[..., None], sampler.triple_offsets[..., None]
    shape = (sampler.batches_per_step, *sampler.triple_counts.shape, sampler.positive_per_partition)
    rows = np.asarray(result["sample_idx"])
    if rows.shape != shape or rows.dtype.kind not in "iu":
        raise ValueError(f"sample_idx must be integers of shape {list(shape)}, not {rows.dtype} {list(rows.shape)}")
    masks = {name: _checked_mask(name, mask, shape) for name, mask in result.items() if name != "sample_idx"}
    for name in masks:
        if name in _TAKEN_NAMES or name.startswith("_"):
            raise ValueError(f"sample_triples cannot name a mask {name!r}")
    positions = rows.astype(np.int64) - offsets
    inside = (positions >= 0) & (positions < counts)
    stray = ~inside & masks.get("triple_mask", True)
    if stray.any():
        place = tuple(np.argwhere(stray)[0].tolist())
        first, count = offsets[place[1:-1]][0], counts[place[1:-1]][0]
        raise ValueError(
            f"sample_idx{list(place)} is {rows[place]}, outside its partition's {count} rows from {first}; "
            "add triple_offsets to positions below triple_counts, or make triple_mask false there"
        )
    positions = np.where(inside, positions, 0)
    copies = 2 if sampler.duplicate_batch else 1
    results = {name: np.tile(mask, copies) for name, mask in masks.items()}
    results[USER_POSITIONS] = positions.astype(np.int32).reshape(shape[0], -1, shape[-1])
    return np.tile(np.where(counts > 0, positions + offsets, 0), copies), results


def _checked_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(mask)
    if array.shape != shape or array.dtype != bool:
        raise ValueError(f"{name} must be bool of shape {list(shape)}, not {array.dtype} {list(array.shape)}")
    return array
