"""The collectives that a sharded table needs, in forms that gloo and NCCL both have."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """The members of a process group, or this process alone if torch.distributed is not running."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        is_running = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if is_running else (0, 1)
        if self.rank < 0:
            raise ValueError("this process is not a member of group; make the embedding only on the group's ranks")

    def are(self, group: dist.ProcessGroup) -> bool:
        return self.size > 1 and group is (self._group or dist.group.WORLD)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """[...] to [rank, ...]. No gradient flows through it."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        if self.size == 1:
            return gathered.copy_(tensor.detach())
        dist.all_gather(list(gathered), tensor.detach().contiguous(), self._group)
        return gathered

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """[receiving rank, ...] to [sending rank, ...], differentiably."""
        return tensor if self.size == 1 else _AllToAll.apply(tensor, self._group)  # type: ignore[no-untyped-call]


class _AllToAll(torch.autograd.Function):
    """A transposition across ranks, so the same exchange takes each gradient back to where its row came from."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        context.group = group
        received = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, context.group), None  # type: ignore[no-untyped-call]
