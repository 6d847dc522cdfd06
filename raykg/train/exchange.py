"""What the ranks settle before they exchange rows: that their batches match, and who holds the rows of which ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from raykg import checks
from raykg.collation.sample_list import SampleList, origin_of, recent_local_ids
from raykg.ids.sharding import Sharding
from raykg.ranks import Ranks

_WHOLE_STEP = -1
_TOO_MANY_FOR_CHANCE = 16  # so many global ids do not look like local ones by accident


def sharding_code(sharding: Sharding) -> int:
    """The sharding's fingerprint, as a number that fits an int64."""
    return int(sharding.fingerprint, 16) >> 1


def check_same_sharding(codes: Iterable[int]) -> None:
    """Raises a RuntimeError unless all the ranks' tables have one `sharding_code`."""
    if len(set(codes)) > 1:
        raise RuntimeError("the ranks' tables have different shardings; make each with the same arguments and seed")


def check_global(ids: Tensor, sharding: Sharding) -> None:
    """Raises a ValueError for the local ids of a "bess" batch, which are all in range for global ones too."""
    if not ids.numel() or sharding.n_shard == 1:
        return
    has_blocks = ids.ndim in (4, 5) and ids.shape[2] == sharding.n_shard and ids.numel() >= _TOO_MANY_FOR_CHANCE
    if (has_blocks and int(ids.long().max()) < sharding.max_entity_per_shard) or any(
        _come_from(ids, field) for field in recent_local_ids()
    ):
        raise ValueError(
            "lookup takes global ids, but these are local ids from a batch in the 'bess' layout; call the table with "
            "the batch itself, or make the loader with layout='global'"
        )


def _come_from(ids: Tensor, field: Tensor) -> bool:
    """Whether `ids` are a view of `field` [batch, ...], or start with a copy of one of its batches."""
    if ids.device == field.device and 0 <= ids.data_ptr() - field.data_ptr() < field.numel() * field.element_size():
        return True
    size = field.shape[1:].numel()
    if not _TOO_MANY_FOR_CHANCE <= size <= ids.numel():
        return False
    return bool((field.flatten(1) == ids.flatten()[:size].to(field)).all(1).any())


def local_ids(batch: SampleList, index: int | None, n_own: int, n_shard: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """A step's heads, tails and any negatives, each [batch, own shard, other shard, ...]. `index` keeps one batch."""
    if not isinstance(batch, SampleList):
        raise TypeError(f"batch must be a SampleList, not {type(batch).__name__}; for global ids, call lookup(ids)")
    if "head" not in batch or "tail" not in batch:
        raise ValueError(f"the batch must have the fields head and tail, but has only {', '.join(batch)}")
    head, tail, negative = batch["head"], batch["tail"], batch.get("negative")
    if head.ndim != 4:
        raise ValueError(
            f"head must have the axes [batch, shard, shard, triple], not the shape {list(head.shape)}; "
            "use layout='bess', and triples partitioned by 'ht_shardpair', or for global ids call lookup(ids)"
        )
    if head.shape[2] != n_shard:
        raise ValueError(f"the batch is for {head.shape[2]} shards, and the table has {n_shard}; use one sharding")
    if head.shape[1] != n_own:
        raise ValueError(
            f"the batch holds {head.shape[1]} of the {n_shard} shards, and this rank's table holds {n_own}; give each "
            "rank its own loader, by prepare_loader or for_rank, and start torch.distributed before making the table"
        )
    if index is None:
        return head, tail, negative
    one = slice(checks.integer("index", index, 0, len(head) - 1), index + 1)
    return head[one], tail[one], None if negative is None else negative[one]


def check_origin(batch: SampleList, sharding: Sharding, shards: range, local_sampling: bool) -> None:
    """Any of these mistakes would look up the wrong rows, in shapes that fit."""
    origin = origin_of(batch)
    if origin is None:
        return
    digest, first_shard, is_local = origin[:3]
    if digest != sharding.fingerprint:
        raise ValueError("the batch comes from another sharding than the table's; give both the same one")
    if first_shard != shards.start:
        raise ValueError(
            f"the batch starts at shard {first_shard}, and this rank's table at shard {shards.start}; "
            "give for_rank this process's rank in the table's group"
        )
    if "negative" in batch and is_local != local_sampling:
        raise ValueError(f"the negative sampler has local_sampling={is_local}; give ShardedEmbedding the same")


def check_in_step(
    ranks: Ranks, sharding: Sharding, batch: SampleList, index: int | None, sent: list[Tensor], device: torch.device
) -> None:
    """Raises on every rank unless all are about to exchange the same batch.

    Otherwise one triple's head would meet another's tail in silence, or unequal sizes would abort the process.
    """
    if ranks.size == 1:
        return
    epoch, step = batch.position or (-1, -1)
    own = [epoch, step, _WHOLE_STEP if index is None else index, sum(ids.numel() for ids in sent)]
    origin = origin_of(batch)
    gathered = ranks.gather_integers([sharding_code(sharding), origin[4] if origin else -1, *own], device)
    check_same_sharding(theirs[0] for theirs in gathered)
    everyone = [theirs[2:] for theirs in gathered]
    if any(theirs != own for theirs in everyone) or batch.position is None:
        held = "; ".join(f"rank {rank} has {_describe(*theirs)}" for rank, theirs in enumerate(everyone))
        raise RuntimeError(
            f"all ranks must hold the same batch of one loader, but {held}. "
            "Restore the same position on every rank, and skip no batch on one alone"
        )
    if len({theirs[1] for theirs in gathered}) > 1:
        raise RuntimeError(
            "the ranks' batch samplers differ in their seed or their triples, so one triple's head would meet "
            "another's tail; make every rank's sampler with the same arguments"
        )


def _describe(epoch: int, step: int, index: int, n_ids: int) -> str:
    if epoch < 0:
        return "a batch that has lost its position (batch.to and batch.copy keep it)"
    return f"epoch {epoch}, step {step}{'' if index == _WHOLE_STEP else f', index {index}'} ({n_ids} rows to send)"


_BAD_IDS = -1  # sent in place of a count


class Route(NamedTuple):
    """One look-up, as one rank sees it."""

    wanted: Tensor
    """[row]: the rows of this rank's table to send, for each rank in turn."""
    n_sent: list[int]
    """How many of those go to each rank."""
    n_received: list[int]
    """How many rows come from each rank."""
    places: Tensor
    """In the shape of the ids: each one's place among the rows that come."""


class Router:
    """Routes look-ups in a table of which each rank holds an equal run of shards, one after another."""

    def __init__(self, sharding: Sharding, ranks: Ranks) -> None:
        self._sharding, self._ranks = sharding, ranks
        self._rows_per_rank = sharding.shard_and_idx_to_entity.size // ranks.size
        self._sharding_code = sharding_code(sharding)

    def route(self, ids: Tensor | ArrayLike, device: torch.device) -> Route:
        """Tells the owner of each distinct id that this rank wants it. All ranks call it, and raise, together."""
        try:
            entities, places = self._distinct(ids)
        except (TypeError, ValueError):
            self._swap_counts([_BAD_IDS] * self._ranks.size, device)  # or the others would wait for this rank
            raise
        shards, indices = self._sharding.entity_to_shard[entities], self._sharding.entity_to_idx[entities]
        rows = torch.from_numpy(shards.astype(np.int64) * self._sharding.max_entity_per_shard + indices)
        n_received = torch.bincount(rows // self._rows_per_rank, minlength=self._ranks.size).tolist()
        n_sent, codes = self._swap_counts(n_received, device)
        if _BAD_IDS in n_sent:
            raise RuntimeError(f"rank {n_sent.index(_BAD_IDS)} gave lookup bad ids; its own error says what is wrong")
        check_same_sharding(codes)
        rows, order = rows.to(device).sort()
        wanted = self._ranks.swap_rows(rows % self._rows_per_rank, n_received, n_sent)
        return Route(wanted, n_sent, n_received, order.argsort()[places.to(device)])

    def _distinct(self, ids: Tensor | ArrayLike) -> tuple[NDArray[Any], Tensor]:
        """The distinct ids, and each id's place among them."""
        if not isinstance(ids, Tensor):
            array = checks.rectangular("ids", ids)
            checks.in_range("ids", array, self._sharding.n_entity)
            ids = torch.from_numpy(array.astype(np.int64))
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise TypeError(f"ids must hold integer ids, not {ids.dtype}")
        distinct, places = torch.unique(ids.long().flatten(), return_inverse=True)
        entities = distinct.cpu().numpy()
        checks.in_range("ids", entities, self._sharding.n_entity)
        check_global(ids, self._sharding)
        return entities, places.view(ids.shape)

    def _swap_counts(self, counts: list[int], device: torch.device) -> tuple[list[int], list[int]]:
        """Sends each rank its count. Gives the count that each sent here, and the code of its sharding."""
        sent = torch.tensor([[count, self._sharding_code] for count in counts], device=device)
        theirs, codes = self._ranks.all_to_all(sent).T.tolist()
        return theirs, codes
