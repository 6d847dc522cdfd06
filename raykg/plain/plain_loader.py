"""The arguments that the loaders of plain batches have in common."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from raykg import checks
from raykg.graph.whole import WholeGraph, checked_columns
from raykg.ids.times import TIME
from raykg.loading.pool import PartitionPool
from raykg.local_ray import uses_a_cluster
from raykg.plain.layout import PlainLayout
from raykg.plain.rows import Rows, SharedGraph
from raykg.ranks import is_distributed
from raykg.store.store import Store, open_graph

FEWEST_TO_SHARE = 1 << 18  # triples; fewer take too little memory to be worth a look at other processes
_OPTIONS = ("num_actors", "actor_options", "pool", "buffer_size", "buffer_bytes", "timeout", "device", "fields")


def shared_graph(graph: Any, options: dict[str, Any]) -> SharedGraph:
    """Opens the graph of a loader that has these `loader_options`."""
    for name in options.keys() - set(_OPTIONS):
        hint = "; num_actors is what makes batches in parallel" * (name == "num_workers")
        raise TypeError(f"there is no argument {name!r}, and the loader options are {', '.join(_OPTIONS)}{hint}")
    graph, pool = open_graph(graph), options.get("pool")
    has_actors = bool(pool.actors) if isinstance(pool, PartitionPool) else options.get("num_actors") != 0
    if not isinstance(graph, Store):
        return SharedGraph(graph)
    is_rank = is_distributed() or "LOCAL_RANK" in os.environ
    only_drives = has_actors and not is_rank and uses_a_cluster()  # so its machine may be too small for the graph
    if sys.platform == "linux" and sum(graph.splits.values()) >= FEWEST_TO_SHARE and not only_drives:
        return SharedGraph(graph, on_node=True)
    return SharedGraph(graph, uses_tasks=has_actors)


def matched_columns(graph: WholeGraph, match: Sequence[str] | None) -> list[str]:
    """The `match` argument as a list without repeats. None stands for the graph's time, if it has one."""
    return list(dict.fromkeys(checked_columns(graph, [TIME] * graph.has_time if match is None else match, "match")))


def plain_layout(
    split: str, served: Rows, batch_size: int, drop_last: bool, seed: int, dtype: torch.dtype
) -> PlainLayout:
    """The layout for a loader's arguments, which are checked here."""
    if dtype not in (torch.int64, torch.int32):
        raise ValueError(f"dtype must be torch.int64 or torch.int32, not {dtype!r}")
    return PlainLayout(
        served.n_rows,
        checks.integer("batch_size", batch_size, 1, 2**62),
        checks.flag("drop_last", drop_last),
        checks.integer("seed", seed),
        "int64" if dtype == torch.int64 else "int32",
        deals_last_round=split != "train" and not drop_last,
        n_entity=served.n_entity,
    )
