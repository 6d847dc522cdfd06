"""The torch.distributed ranks that evaluate together. Here they are *workers*, since a rank is also an answer's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raykg import checks
from raykg.kernels.kernel import Array

T = TypeVar("T")


class Workers:
    """The members of a process group, or this process alone. All members must make the same calls, in one order.

    Args:
        world_size: None for as many as there are, or 1 for this process alone.
        group: By default all ranks, if torch.distributed is running.
        device: The GPU through which NCCL is to talk. By default the current one.
    """

    def __init__(self, world_size: int | None, group: dist.ProcessGroup | None, device: torch.device | None) -> None:
        self._group, self._device = group, device
        is_shared = world_size != 1 and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if is_shared else (0, 1)
        if self.rank < 0:
            raise ValueError("this process is not a member of group; evaluate only on the group's ranks")
        if world_size is not None and checks.integer("world_size", world_size, 1) != self.size:
            raise ValueError(
                f"world_size is {world_size}, but the number of ranks in torch.distributed is {self.size}; "
                "leave it out to use them all, or give 1 to work on this rank alone"
            )

    def gather(self, value: T) -> list[T]:
        """Every worker's `value`, which is pickled, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value, self._group)
        return values

    def sum(self, counts: Array) -> Array:
        """The sum of every worker's `counts`."""
        if self.size == 1:
            return counts
        with self._talking() as device:
            total = torch.tensor(counts, device=device)
            dist.all_reduce(total, group=self._group)
            return total.cpu().numpy()

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Raises a ValueError on every worker if their `settings` differ."""
        first, *others = self.gather(settings)
        for rank, theirs in enumerate(others, 1):
            differing = [name for name in first if theirs.get(name) != first[name]]
            if differing:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(differing)}; give all ranks the same arguments, "
                    "or world_size=1 for each to work alone"
                )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails on any worker it raises on all, so that none is left waiting.

        A worker that failed raises its own error. The others raise a ValueError or TypeError if that was one, and
        otherwise a RuntimeError.
        """
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
            self.gather(kind(f"rank {self.rank} failed with {type(error).__name__}: {error}"))
            raise
        failures: list[Any] = self.gather(None)
        for failure in filter(None, failures):
            raise failure

    @contextlib.contextmanager
    def _talking(self) -> Iterator[str]:
        """Gives the device that the backend sends from."""
        # Such as "cpu:gloo,cuda:nccl". `get_backend`, which is all that old versions have, may say only "undefined".
        backends = str(getattr(dist, "get_backend_config", dist.get_backend)(self._group))
        with torch.inference_mode(False):  # gloo's threads cannot write to tensors that were made in inference mode
            if "nccl" in backends and "gloo" not in backends:
                with torch.cuda.device(self._device):
                    yield "cuda"
            else:
                yield "cpu"
