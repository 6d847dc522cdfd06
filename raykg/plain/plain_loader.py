"""What the loaders of plain batches have in common: ranks that take turns, and a whole graph for their pool."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch

from raykg import checks
from raykg.batches.plan import Plan
from raykg.collation.sample_list import Batch
from raykg.loading.loader import Loader, Sampler
from raykg.loading.pool import ActorOptions, PartitionPool
from raykg.plain.layout import PlainLayout
from raykg.plain.rows import SharedGraph
from raykg.ranks import distributed_rank
from raykg.store.store import Store, open_graph
from raykg_actors.plans import Rank

_OPTIONS = ("num_actors", "actor_options", "pool", "buffer_size", "buffer_bytes", "timeout", "device", "fields")


def shared_graph(graph: Any, options: dict[str, Any]) -> SharedGraph:
    """Opens the graph of a loader that has these `loader_options`."""
    for name in options.keys() - set(_OPTIONS):
        hint = "; num_actors is what makes batches in parallel" * (name == "num_workers")
        raise TypeError(f"there is no argument {name!r}, and the loader options are {', '.join(_OPTIONS)}{hint}")
    graph, pool = open_graph(graph), options.get("pool")
    has_actors = bool(pool.actors) if isinstance(pool, PartitionPool) else options.get("num_actors") != 0
    return SharedGraph(graph, uses_tasks=has_actors and isinstance(graph, Store))


def plain_layout(
    split: str, n_rows: int, batch_size: int, drop_last: bool, seed: int, dtype: torch.dtype
) -> PlainLayout:
    """The layout for a loader's arguments, which are checked here."""
    if dtype not in (torch.int64, torch.int32):
        raise ValueError(f"dtype must be torch.int64 or torch.int32, not {dtype!r}")
    return PlainLayout(
        n_rows,
        checks.integer("batch_size", batch_size, 1, 2**62),
        checks.flag("drop_last", drop_last),
        checks.integer("seed", seed),
        "int64" if dtype == torch.int64 else "int32",
        deals_last_round=split != "train" and not drop_last,
    )


class PlainLoader(Loader):
    """A loader whose rank, unless it is given, comes from torch.distributed as it is at that moment."""

    _batch_class = Batch

    def __init__(
        self, shared: SharedGraph, sampler: Sampler, rank: int | None, world_size: int | None, **options: Any
    ) -> None:
        self._graph = shared.graph
        try:
            super().__init__(sampler, **_given_rank(rank, world_size), **options)
        finally:
            del self._graph
        if shared.uses_tasks:
            self.state_dict()  # its fingerprint is worked out in tasks, so it cannot wait until Ray may be gone

    def _start_pool(
        self, plan: Plan, writers: range, num_actors: int | None, options: ActorOptions | None
    ) -> PartitionPool:
        return PartitionPool(self._graph, num_actors, options)

    def _rank_now(self) -> Rank:
        return super()._rank_now() if self._knows_its_rank else distributed_rank()

    def _begin_epoch(self) -> None:
        if not len(self):
            warnings.warn(
                "with drop_last, there are too few rows to give each rank one full batch, so this epoch is empty; "
                "lower batch_size",
                stacklevel=3,
            )
        super()._begin_epoch()

    def _settle_rank(self) -> None:
        if (rank := distributed_rank()) != self._stream.feed.rank:
            self._stream.switch(replace(self._stream.feed, rank=rank), self._stream.deployment)

    def _check_can_split(self) -> None:
        if self._knows_its_rank:
            super()._check_can_split()


def _given_rank(rank: int | None, world_size: int | None) -> dict[str, Any]:
    """Nothing, if the arguments say no more than torch.distributed does: its group may yet start, or be another."""
    found = distributed_rank()
    if world_size is None and rank in (None, found.number):
        return {}
    if world_size is None and found.world_size == 1:
        raise ValueError(f"rank is {rank!r}, but torch.distributed is not running to count the ranks; pass world_size")
    if rank is not None or world_size == 1:
        return {"rank": rank or 0, "world_size": found.world_size if world_size is None else world_size}
    if world_size != found.world_size:
        has = f"has {found.world_size} ranks" if found.world_size > 1 else "is not running"
        raise ValueError(f"world_size is {world_size!r}, but torch.distributed {has}, so it gives no rank; pass rank")
    return {}
