"""The collectives that a sharded table needs, in forms that gloo and NCCL both have."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """The members of a process group, or this process alone if torch.distributed is not running."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank, self.size = self._place_now()
        if self.rank < 0:
            raise ValueError("this process is not a member of group; make the embedding only on the group's ranks")

    def _place_now(self) -> tuple[int, int]:
        is_running = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(self._group), dist.get_world_size(self._group)) if is_running else (0, 1)

    def check_unchanged(self) -> None:
        """Raises a RuntimeError if the process group has started or ended since, or this is a copy on another rank."""
        rank, size = self._place_now()
        if (rank, size) != (self.rank, self.size):
            raise RuntimeError(
                f"this ShardedEmbedding was made for rank {self.rank} of {self.size}, but this process is now rank "
                f"{rank} of {size}, so its rows are not this rank's share. Make the table on each rank, after "
                "torch.distributed.init_process_group; gather_table and load_table carry rows over"
            )

    def n_shared_with(self, group: dist.ProcessGroup) -> int:
        """How many of these ranks are in another group too."""
        ours, theirs = (
            set(
                range(dist.get_world_size()) if each in (None, dist.group.WORLD) else dist.get_process_group_ranks(each)
            )
            for each in (self._group, group)
        )
        return len(ours & theirs)

    def gather_integers(self, own: list[int], device: torch.device) -> list[list[int]]:
        """Every rank's integers, by rank."""
        return [own] if self.size == 1 else self.all_gather(torch.tensor(own, device=device)).tolist()

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """[...] to [rank, ...]. No gradient flows through it."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        if self.size == 1:
            return gathered.copy_(tensor.detach())
        dist.all_gather(list(gathered), tensor.detach().contiguous(), self._group)
        return gathered

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """[receiving rank, ...] to [sending rank, ...], differentiably."""
        return self.swap_rows(tensor, [1] * self.size, [1] * self.size)

    def swap_rows(self, rows: torch.Tensor, n_sent: list[int], n_received: list[int]) -> torch.Tensor:
        """Sends each rank its run of `rows`, and joins the runs that arrive, differentiably. A run may be empty.

        `n_sent` and `n_received` are the runs' lengths, for each rank in turn.
        """
        if self.size == 1:
            return rows
        return _SwapRows.apply(rows, n_sent, n_received, self._group)  # type: ignore[no-untyped-call,no-any-return]


class _SwapRows(torch.autograd.Function):
    """The same exchange in the other direction takes each gradient back to where its row came from."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, n_sent: list[int], n_received: list[int], group: dist.ProcessGroup | None
    ) -> torch.Tensor:
        context.way_back = n_received, n_sent, group
        received = rows.new_empty(sum(n_received), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), n_received, n_sent, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _SwapRows.apply(gradient, *context.way_back), None, None, None  # type: ignore[no-untyped-call]
