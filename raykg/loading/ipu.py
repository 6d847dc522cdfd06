"""PopTorch's options, read by duck typing, since PopTorch comes only with Graphcore's SDK."""

from __future__ import annotations

from functools import reduce
from typing import Any


def checked_rank(options: Any, n_shard: int, batches_per_step: int) -> tuple[int, int]:
    """This process's rank and the world size, if `options` expect the batches that a sampler makes."""
    group_size = getattr(options, "input_group_size", 1)
    if group_size != 1:
        raise ValueError(f"options.input_group_size is {group_size}, but each replica needs its own shard; make it 1")
    replicas, processes = _read(options, "replication_factor"), _read(options, "Distributed.numProcesses")
    if replicas * processes != n_shard:
        raise ValueError(
            f"the options have {replicas * processes} replicas in all (replication_factor {replicas} x "
            f"Distributed.numProcesses {processes}), but the sampler has {n_shard} shards; make them equal"
        )
    iterations, accumulation = _read(options, "device_iterations"), _read(options, "Training.gradient_accumulation")
    if iterations * accumulation != batches_per_step:
        raise ValueError(
            f"the options take {iterations * accumulation} batches a step (device_iterations {iterations} x "
            f"Training.gradient_accumulation {accumulation}), but batches_per_step is {batches_per_step}; "
            "make them equal"
        )
    return _read(options, "Distributed.processId"), processes


def _read(options: Any, path: str) -> int:
    try:
        return int(reduce(getattr, path.split("."), options))
    except AttributeError:
        raise TypeError(
            f"options must be a poptorch.Options, but this {type(options).__name__} has no {path}"
        ) from None
