"""What loaders, sharded tables and evaluation know of torch.distributed, in forms that gloo and NCCL both have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from raykg import checks
from raykg_actors.hosts import Rank

T = TypeVar("T")

# Chosen once, since a loader may ask at every step.
is_distributed = dist.is_initialized if dist.is_available() else lambda: False

_EXCHANGING = ""  # what a rank answers in a roll call, unless it has stopped and says why

_before_exchange: ContextVar[Callable[[], None]] = ContextVar("before_exchange", default=lambda: None)


def distributed_rank(group: dist.ProcessGroup | None = None) -> Rank:
    """This process's rank and the number of ranks, or 0 and 1 if torch.distributed is not running."""
    return Rank(dist.get_rank(group), dist.get_world_size(group)) if is_distributed() else Rank()


class Ranks:
    """The members of a process group, or this process alone. All members must make the same calls, in one order.

    Args:
        group: By default all ranks, if torch.distributed is running.
        world_size: None for as many as there are, or 1 for this process alone.
        device: The GPU through which NCCL is to send what is not a tensor yet. By default the current one.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, world_size: int | None = None, device: torch.device | None = None
    ) -> None:
        self._group, self._device = group, device
        self.rank, self.size = (0, 1) if world_size == 1 else distributed_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group; make this call only on the group's ranks")
        if world_size is not None and checks.integer("world_size", world_size, 1) != self.size:
            raise ValueError(
                f"world_size is {world_size}, but the number of ranks in torch.distributed is {self.size}; "
                "leave it out to use them all, or give 1 to work on this rank alone"
            )

    def check_unchanged(self) -> None:
        """Raises a RuntimeError if the process group has started or ended since, or this is a copy on another rank."""
        rank, size = distributed_rank(self._group)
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

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, which is pickled, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value, self._group)
        return values

    def sum(self, counts: NDArray[Any]) -> NDArray[Any]:
        """The sum of every rank's `counts`."""
        if self.size == 1:
            return counts
        with self._talking() as device:
            total = torch.tensor(counts, device=device)
            dist.all_reduce(total, group=self._group)
            return total.cpu().numpy()

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Raises a ValueError on every rank if their `settings` differ."""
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
        """If the block fails on any rank it raises on all, so that none is left waiting.

        A rank that failed raises its own error. The others raise a ValueError or TypeError if that was one, and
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


def before_exchange() -> None:
    """Raises if the other ranks might not join the exchange that a table on several ranks is about to start."""
    _before_exchange.get()()


def ranks_apart() -> contextlib.AbstractContextManager[None]:
    """Refuses exchanges in the block, where each rank calls `score` as often as its own work needs."""

    def refuse() -> None:
        raise ValueError(
            "score uses a ShardedEmbedding, which needs all its ranks in every call, but here each rank works on its "
            "own. Call evaluate or predict on all of them, with own_entities=table.own_entities"
        )

    return _calling(refuse)


@contextlib.contextmanager
def ranks_together(ranks: Ranks) -> Iterator[None]:
    """Holds a roll call before each exchange in the block, and at its end.

    A rank whose `score` failed before its look-up reaches the end early. Its last roll call then meets the one before
    another rank's exchange, which raises instead of waiting.
    """
    absence = ""

    def roll_call() -> None:
        nonlocal absence
        if not absence:
            answers = enumerate(ranks.gather(_EXCHANGING))
            absence = next((f"rank {rank} {answer}" for rank, answer in answers if answer != _EXCHANGING), "")
        if absence:
            raise RuntimeError(f"this rank's score is looking up rows, but {absence}")

    farewell = "has finished; score must make the same look-ups on every rank"
    try:
        with _calling(roll_call):
            yield
    except Exception as error:
        if not absence:
            ranks.gather(f"failed with {type(error).__name__}: {error}")
        raise
    if not absence:
        ranks.gather(farewell)


@contextlib.contextmanager
def _calling(check: Callable[[], None]) -> Iterator[None]:
    token = _before_exchange.set(check)
    try:
        yield
    finally:
        _before_exchange.reset(token)
