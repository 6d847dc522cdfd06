"""Partition books: which rank owns each id."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks

if TYPE_CHECKING:
    import torch

_RUNS_PER_RANK = 128


class RangePartitionBook:
    """Gives each rank a contiguous range of ids. `book[ids]` returns their owners.

    Args:
        partition_ranges: Each rank's exclusive end, in ascending order. [3, 5] gives ids 0 to 2 to rank 0.
        partition_idx: The rank that holds this book.
    """

    def __init__(self, partition_ranges: Sequence[int], partition_idx: int) -> None:
        ends = np.asarray(partition_ranges).tolist()
        is_list = np.ndim(ends) == 1 and len(ends) > 0
        if not is_list or ends != sorted(checks.integer("each of partition_ranges", end) for end in ends):
            raise ValueError(f"partition_ranges must list each rank's exclusive end in ascending order, not {ends}")
        self.partition_ranges: list[int] = ends
        self.partition_idx = checks.integer("partition_idx", partition_idx, maximum=len(ends) - 1)

    def __getitem__(self, ids: Any) -> Any:
        """The owner of each id, as int64: a tensor for a tensor, otherwise NumPy."""
        if is_tensor(ids):
            return sys.modules["torch"].as_tensor(self[ids.cpu().numpy()], device=ids.device)
        ids = np.asarray(ids)
        checks.in_range("ids", ids, self.partition_ranges[-1])
        ends, shift, owner_of_run = _owners_of_runs(tuple(self.partition_ranges))
        flat = ids.astype(np.int64, copy=False).reshape(-1)
        found = owner_of_run.take(flat >> shift)
        unsettled = np.flatnonzero(found < 0)
        found[unsettled] = ends.searchsorted(flat[unsettled], side="right")
        return found.reshape(ids.shape)[()]

    def ids_on(self, rank: int) -> range:
        """Returns the ids that `rank` owns, as a `range`."""
        rank = checks.integer("rank", rank, maximum=len(self.partition_ranges) - 1)
        return range(self.partition_ranges[rank - 1] if rank else 0, self.partition_ranges[rank])

    def __repr__(self) -> str:
        return f"RangePartitionBook({self.partition_ranges}, {self.partition_idx})"


@functools.lru_cache(maxsize=16)
def _owners_of_runs(ranges: tuple[int, ...]) -> tuple[NDArray[np.int64], int, NDArray[np.int64]]:
    """Cuts the ids into runs of `1 << shift`, which spares nearly all of them a search.

    Returns:
        The ranges as an array; `shift`; and each run's owner, or -1 if it has several.
    """
    ends, shift = np.array(ranges, np.int64), (ranges[-1] // (_RUNS_PER_RANK * len(ranges))).bit_length()
    firsts = np.arange((ranges[-1] >> shift) + 1, dtype=np.int64) << shift
    of_first, of_last = (ends.searchsorted(ids, side="right") for ids in (firsts, firsts + ((1 << shift) - 1)))
    return ends, shift, np.where(of_first == of_last, of_first, -1)


def build_partition_book(num_entities: int, rank: int, world_size: int) -> RangePartitionBook:
    """Deals ids to ranks as evenly as it can: rank r's range ends before `(r + 1) * num_entities // world_size`.

    Args:
        num_entities: The number of ids.
        rank: The rank that holds the book. It changes no range.
        world_size: The number of ranks.
    """
    num_entities = checks.integer("num_entities", num_entities)
    world_size = checks.integer("world_size", world_size, 1)
    rank = checks.integer("rank", rank, maximum=world_size - 1)
    return RangePartitionBook([(r + 1) * num_entities // world_size for r in range(world_size)], rank)


def get_ids_on_rank(partition_book: RangePartitionBook | torch.Tensor, rank: int) -> torch.Tensor:
    """Returns the ids that `rank` owns, as ascending int64. The book is a range book, or a 1-d tensor of owners."""
    import torch

    if isinstance(partition_book, RangePartitionBook):
        ids = partition_book.ids_on(rank)
        return torch.arange(ids.start, ids.stop)
    return torch.from_numpy(np.flatnonzero(_checked_owners(partition_book) == checks.integer("rank", rank)))


def get_total_ids(partition_book: RangePartitionBook | torch.Tensor) -> int:
    """How many ids a range book, or a 1-d tensor of owners, covers."""
    if isinstance(partition_book, RangePartitionBook):
        return partition_book.partition_ranges[-1]
    return len(_checked_owners(partition_book))


def owners(book: RangePartitionBook | torch.Tensor) -> tuple[NDArray[np.int32], int]:
    """Each id's owner, and the number of ranks."""
    if isinstance(book, RangePartitionBook):
        n_rank = len(book.partition_ranges)
        return np.repeat(np.arange(n_rank, dtype=np.int32), np.diff(book.partition_ranges, prepend=0)), n_rank
    owner = _checked_owners(book).astype(np.int32)
    return owner, int(owner.max(initial=0)) + 1


def _checked_owners(book: Any) -> NDArray[Any]:
    """The book's own values, without a copy."""
    owner = checks.rectangular("a book of owners", book.cpu() if is_tensor(book) else book)
    if owner.ndim != 1:
        raise ValueError(f"a book of owners must have shape [id], not {list(owner.shape)}")
    checks.in_range("a book of owners", owner, checks.MAX_ID)
    return owner


def is_tensor(value: Any) -> bool:
    """Tells whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
