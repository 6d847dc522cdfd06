"""How Lightning and Hugging Face's Trainer steer a loader, and what PopTorch's options say."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import FrameType
from typing import Any


class EpochSetter:
    """What `Loader.sampler` is. Lightning and others set the epoch through it, as through a DistributedSampler."""

    def __init__(self, set_epoch: Callable[[int], None], follow_lightning: Callable[[int, float], None]) -> None:
        self._set_epoch, self._follow_lightning = set_epoch, follow_lightning

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, except that a run which Lightning resumes goes on from the saved position."""
        loop = _lightning_fit_loop(sys._getframe(1).f_back)  # noqa: SLF001 (documented, despite its name)
        if loop is None:
            self._set_epoch(epoch)
            return
        # After estimated_stepping_batches has set the loaders up, Lightning reads their states but never loads them.
        loop._load_combined_loader_states()  # noqa: SLF001
        self._follow_lightning(epoch, loop.trainer.num_training_batches)


def _lightning_fit_loop(frame: FrameType | None) -> Any:
    """Lightning's training loop, if `frame` is the one that starts an epoch. A loader has no other way to reach it."""
    loop = frame.f_locals.get("self") if frame and frame.f_code.co_name == "on_advance_start" else None
    return loop if hasattr(loop, "_load_combined_loader_states") else None


class StepSampler:
    """What `Loader.batch_sampler` is: for each step of an epoch, a list of one function that takes that step.

    Accelerate resumes an epoch with a DataLoader of its own, made of a loader's `dataset`, its `collate_fn`, and all
    but the first lists of this sampler. The steps that it skips are never made.
    """

    def __init__(
        self, n_steps: Callable[[], int], set_epoch: Callable[[int], None], after: Callable[[int], Any]
    ) -> None:
        self._n_steps, self.set_epoch, self._batches_after = n_steps, set_epoch, after

    def __len__(self) -> int:
        return self._n_steps()

    def __iter__(self) -> Iterator[list[Callable[[], Any]]]:
        batches = None

        def take(n_skipped: int) -> Any:
            nonlocal batches
            batches = batches or self._batches_after(n_skipped)
            return next(batches)

        return ([partial(take, step)] for step in range(len(self)))


class StepDataset:
    """What `Loader.dataset` is. Its indices are the functions that a `StepSampler` gives."""

    def __getitem__(self, take: Callable[[], Any]) -> Any:
        if not callable(take):
            raise TypeError("a loader's dataset is only for its batch_sampler; iterate over the loader itself")
        return take()


def only_step(steps: list[Any]) -> Any:
    """Returns the one step in a list. It is a loader's `collate_fn`, since a step is a whole batch already."""
    return steps[0]


def rank_in_options(options: Any, n_shard: int, batches_per_step: int) -> tuple[int, int]:
    """This process's rank and the world size, if `options` expect the batches that a sampler makes."""
    group_size = getattr(options, "input_group_size", 1)
    if group_size != 1:
        raise ValueError(f"options.input_group_size is {group_size}, but each replica needs its own shard; make it 1")
    replicas, processes = _option(options, "replication_factor"), _option(options, "Distributed.numProcesses")
    if replicas * processes != n_shard:
        raise ValueError(
            f"the options have {replicas * processes} replicas in all (replication_factor {replicas} x "
            f"Distributed.numProcesses {processes}), but the sampler has {n_shard} shards; make them equal"
        )
    iterations, accumulation = _option(options, "device_iterations"), _option(options, "Training.gradient_accumulation")
    if iterations * accumulation != batches_per_step:
        raise ValueError(
            f"the options take {iterations * accumulation} batches a step (device_iterations {iterations} x "
            f"Training.gradient_accumulation {accumulation}), but batches_per_step is {batches_per_step}; "
            "make them equal"
        )
    return _option(options, "Distributed.processId"), processes


def _option(options: Any, path: str) -> int:
    try:
        return int(reduce(getattr, path.split("."), options))
    except AttributeError:
        raise TypeError(
            f"options must be a poptorch.Options, but this {type(options).__name__} has no {path}"
        ) from None
