"""Where the rows for a rank's global ids are, and which of its own rows the other ranks want."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from raykg import checks
from raykg.ids.sharding import Sharding
from raykg.ranks import Ranks
from raykg.train.batches import check_global, check_same_sharding, sharding_code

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
