"""The loaders of plain batches, which turn their arguments into a plan: of triples, and of queries."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch

from raykg import checks
from raykg.batches.plan import Plan
from raykg.batches.stage import Stage
from raykg.collation.sample_list import SampleList, with_side
from raykg.graph.whole import SIDES, WholeGraph, check_has_time, checked_columns
from raykg.ids.hashing import digest
from raykg.ids.times import TIME
from raykg.loading.loader import Loader
from raykg.loading.pool import PartitionPool
from raykg.local_ray import uses_a_cluster
from raykg.plain.answers import QueryFields, QueryTable, query_table
from raykg.plain.by_time import batch_by_time
from raykg.plain.distinct import Distinct, feature_stages
from raykg.plain.distributions import Custom, Distribution, SameType
from raykg.plain.layout import PlainLayout
from raykg.plain.negatives import (
    CORRUPTIONS,
    ChooseSides,
    DrawAndFilter,
    Filter,
    FilterIndex,
    Negatives,
    checked_distributions,
)
from raykg.plain.neighbors import Edges, HiddenEdges, Neighborhoods, check_options, edge_splits
from raykg.plain.rows import DataDigests, Rows, SharedGraph, compute
from raykg.plain.triples import RowNumbers, TripleColumn, Triples, weight_column
from raykg.plain.user_stages import UserStage, checked_stages
from raykg.ranks import is_distributed
from raykg.store.store import Store, open_graph


class TripleLoader(Loader):
    """Serves a split's triples as flat batches of global ids, with negatives. It is a `Loader`.

    An epoch has every triple once. Batch j depends only on the data, the settings, the seed, the epoch and j, so any
    actors give the same bytes, and so do any number of ranks until the last round. With B rows, a batch's fields are:

    | Field                                           | Shape             | Present                                    |
    |-------------------------------------------------|-------------------|--------------------------------------------|
    | `head`, `relation`, `tail`, extra columns       | [B]               | Always                                     |
    | `triple_idx`, `triple_weight`                   | [B]               | `return_triple_idx`, `subsampling_weights` |
    | `corrupt_head`                                  | [B]               | With negatives: true if a head is replaced |
    | `negative`, `shared_negative`, `group_negative` | [B or G, K], [K]  | With negatives of that kind, for G groups  |
    | Their `_mask`, such as `negative_mask`          | [B, K]            | With `filter`, or with `InBatch`           |
    | Their `_log_prob`                               | As the ids        | `log_prob`                                 |

    Args:
        graph: A `KGDataset`, a `Store`, or the path of a store or of files of triples.
        split: The split to serve.
        batch_size: Rows in a batch, for one rank.
        negatives: A count of uniform negatives for each row, a distribution from `raykg.negatives`, or a list of them.
        corrupt: The end that negatives replace: "tail", "head", "both" (a fair coin for each row), or "bernoulli"
            (more often the head, the more tails a relation has for each head).
        filter: The splits whose triples are known: a name, a list of names, or "all". A negative's mask is false if
            it makes a known triple or the row's own. Filtering changes no draw.
        match: Extra columns, such as ["time"], in which a known triple must also equal the row. By default
            ["time"] on a graph with a time, and otherwise none.
        inverse: Also serve (t, r + n_relation_type, h) for each (h, r, t). The inverse of row i of T is row T + i.
        log_prob: Add the natural log of each negative's chance under its own distribution.
        subsampling_weights: Add `triple_weight`, `1 / sqrt(count(h, r) + count(r, t) + 6)`, as RotatE has it.
        return_triple_idx: Add `triple_idx`, each row's number in the split.
        neighbors: Add a subgraph around the batch, with this many incoming edges for each node at each hop, or all
            for -1. It has PyG's fields. On a graph with a time, each row's subgraph is from before that row's time.
        neighbor_split: The split, or a list of splits, that gives the edges. By default "train", or with a time, the
            served split and those before it.
        neighbor_exclude: Without a time, the edges that each row leaves out: all between its two entities for "pair",
            or its own for "triple". For a split that gives no edges, it is always "triple".
        neighbor_order: Draw edges at random for "uniform", or with a time, take the most recent for "latest".
        window: With a time, take only edges that are at most this many ticks before the row.
        return_hidden_edges: Add `hidden_edges`: the places, in `graph.edges(neighbor_split)`, of the edges left out.
        pad_to: (nodes, edges), to give subgraphs fixed shapes, with `node_mask` and `edge_mask`.
        distinct: Add `n_id`, the batch's distinct entities in ascending order, and for each field of entities its
            places in that, such as `head_index`. With `neighbors`, these are the subgraph's.
        features: Names in `graph.features`. Each becomes a field with a row for each of `n_id`, so it implies
            `distinct`.
        stages: Objects that add fields of your own, such as a `Lookup`, a `Map` or any other `Stage`. They run last.
        by_time: Give each batch the rows of one time, so that any batch may be short. Unshuffled, the times ascend.
        seed: For the order, and for every draw.
        shuffle: Take the rows in a new order in each epoch, and not in the split's.
        drop_last: Serve only rounds in which every rank gets a full batch. Otherwise, for "train", ranks that the last
            round leaves out get the epoch's first batches again, with `is_repeat`. For any other split, that round's
            rows are dealt evenly among the ranks.
        dtype: Of ids: `torch.int64`, or `torch.int32` at half the bytes.
        rank: Which of `world_size` ranks this is. By default both come from torch.distributed, whenever it is running.
        world_size: 1 keeps a loader whole under torch.distributed.
        **loader_options: `num_actors`, `actor_options`, `pool`, `buffer_size`, `buffer_bytes`, `timeout`, `device`
            and `fields`, as for `Loader`.

    Raises:
        ValueError: If a setting does not suit the graph, or the largest possible batch exceeds `buffer_bytes`.
    """

    def __init__(
        self,
        graph: Any,
        split: str = "train",
        *,
        batch_size: int,
        negatives: Any = None,
        corrupt: str = "both",
        filter: str | Sequence[str] | None = None,
        match: Sequence[str] | None = None,
        inverse: bool = False,
        log_prob: bool = False,
        subsampling_weights: bool = False,
        return_triple_idx: bool = False,
        neighbors: Sequence[int] | None = None,
        neighbor_split: str | Sequence[str] | None = None,
        neighbor_exclude: str = "pair",
        neighbor_order: str = "uniform",
        window: float | None = None,
        return_hidden_edges: bool = False,
        pad_to: tuple[int, int] | None = None,
        distinct: bool = False,
        features: Sequence[str] = (),
        stages: Sequence[Stage] = (),
        by_time: bool = False,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        dtype: torch.dtype = torch.int64,
        rank: int | None = None,
        world_size: int | None = None,
        **loader_options: Any,
    ) -> None:
        shared = shared_graph(graph, loader_options)
        served, corrupt = Rows(shared, split, inverse), checks.choice("corrupt", corrupt, CORRUPTIONS)
        layout = plain_layout(split, served, batch_size, drop_last, seed, dtype)
        known = [] if filter is None else shared.splits(filter, "filter")
        match = sorted(matched_columns(shared.graph, match)) if known or match is not None else []
        if match and not known:
            raise ValueError("match says which triples of filter count as known, so it needs filter too")

        positives: list[Stage] = [Triples(served.split.triples, served.n_relation)]
        if checks.flag("by_time", by_time):
            check_has_time(shared.graph, "by_time")
            layout, first_stage = batch_by_time(layout, served)
            positives.insert(0, first_stage)
        positives += [TripleColumn(name, served.dtypes[name], values) for name, values in served.split.columns.items()]
        if checks.flag("return_triple_idx", return_triple_idx):
            positives.append(RowNumbers())
        if checks.flag("subsampling_weights", subsampling_weights):
            positives.append(weight_column(served))

        check_options(shared.graph, neighbors, neighbor_exclude, neighbor_order, window, pad_to)
        neighborhoods, edge_names = None, []
        edge_settings: dict[str, Any] = {"neighbors": None}
        if checks.flag("return_hidden_edges", return_hidden_edges) or neighbors is not None:
            edge_names = edge_splits(shared.graph, split, neighbor_split)
            edges = Edges.of(shared, edge_names, split, neighbor_exclude)
            edge_settings["neighbor_exclude"] = edges.exclude
            if return_hidden_edges:
                positives.append(HiddenEdges.of(edges, layout))
            if neighbors is not None:
                neighborhoods = Neighborhoods.of(edges, neighbors, neighbor_order, window, pad_to, by_time)
                edge_settings.update(neighborhoods.settings())
        edge_data = list(map(shared.split, edge_names)), ["time"] * shared.graph.has_time
        settings = TripleSettings(
            layout,
            served,
            positives,
            corrupt,
            checks.flag("log_prob", log_prob),
            FilterIndex.of(served, corrupt, known, match) if known else None,
            neighborhoods,
            checks.flag("distinct", distinct),
            feature_stages(shared.graph, features),
            checked_stages(stages),
            fingerprint={
                "loader": "triples",
                **served.settings(layout),
                **({"by_time": True} if by_time else {}),
                "corrupt": corrupt,
                "match": match,
                "subsampling_weights": bool(subsampling_weights),
                **edge_settings,
            },
            digests=DataDigests(
                {"triples": ([served.split], list(served.dtypes)), "filter": (known, match), "edges": edge_data}
            ),
        )
        self._recipe = partial(triple_plan, settings)
        super().__init__(self._recipe(negatives), rank=rank, world_size=world_size, shuffle=shuffle, **loader_options)
        if shared.is_remote:
            self.state_dict()  # its fingerprint is worked out in tasks, so it cannot wait until Ray may be gone

    def set_negatives(self, negatives: Any) -> None:
        """Replaces the negatives from the next iteration on, for example with hard ones that the model has just found.

        The actors, their indexes, the position and the positives stay as they are. Tables and functions are copied now.
        Under several ranks, call it on each rank's own loader.

        Args:
            negatives: As for the constructor.
        """
        self._replan(negatives)


class QueryLoader(Loader):
    """Serves each distinct query of a split once an epoch, with all its known answers. It is a `Loader`.

    A batch of B queries has `entity`, `relation` and the `match` columns, each [B], and `answer_index`, [2, pair]: a
    row of the batch, and one of its answers. So `labels[tuple(batch.answer_index)] = 1` marks them all, and a query
    with many answers pads nothing. `batch.side` is `side`.

    Args:
        graph: A `KGDataset`, a `Store`, or the path of a store or of files of triples.
        split: The split whose queries are served. Unshuffled, they come in the order in which it first has them.
        batch_size: Queries in a batch, for one rank.
        side: What the answers are: "tail" for each (head, relation), or "head" for each (relation, tail).
        known: The splits that give the answers: a name, a list of names, or "all". For "train" it defaults to
            that split. Any other split needs it.
        match: Extra columns, such as ["time"], that are part of a query. By default ["time"] on a graph with a
            time, and otherwise none.
        inverse: Also serve the queries of (t, r + n_relation_type, h), so that one `side` covers both ends.
        seed: For the order.
        shuffle: Take the queries in a new order in each epoch.
        drop_last: Serve only rounds in which every rank gets a full batch.
        dtype: Of the ids: `torch.int64` or `torch.int32`.
        rank: This process's place among `world_size` ranks, which take turns. By default, from `torch.distributed`.
        world_size: The number of ranks. 1 keeps the loader whole under `torch.distributed`.
        **loader_options: `num_actors`, `pool`, `buffer_bytes` and the other options that `TripleLoader` passes on.
    """

    def __init__(
        self,
        graph: Any,
        split: str = "train",
        *,
        batch_size: int,
        side: str = "tail",
        known: str | Sequence[str] | None = None,
        match: Sequence[str] | None = None,
        inverse: bool = False,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        dtype: torch.dtype = torch.int64,
        rank: int | None = None,
        world_size: int | None = None,
        **loader_options: Any,
    ) -> None:
        shared = shared_graph(graph, loader_options)
        served, self._side = Rows(shared, split, inverse), checks.choice("side", side, SIDES)
        layout = plain_layout(split, served, batch_size, drop_last, seed, dtype)
        if known is None and split != "train":
            raise ValueError(
                f"a QueryLoader of {split!r} needs known, or the answers in other splits would pass for wrong ones: "
                f"give known='all' to filter or label by every true answer, or known={split!r} for this split's alone"
            )
        splits = [served.split] if known is None else shared.splits(known, "known")
        match = matched_columns(shared.graph, match)

        table = query_table(served, side, splits, match)
        n_queries, most_pairs = compute(QueryTable.measure, table, layout.batch_size)
        columns = {name: (served.dtypes[name], served.split.columns[name]) for name in match}
        stage = QueryFields(table, most_pairs, side, served.split.triples, served.n_relation, columns)
        settings = {"loader": "queries", **served.settings(layout), "side": side, "match": match}
        digests = DataDigests({"triples": ([served.split], match), "known": (splits, match)})
        plan = Plan(
            replace(layout, n_rows=n_queries).followed_by(stage),
            [stage],
            None,
            served.n_entity,
            lambda: {**settings, **digests.values},
            lambda: "That is for the queries with the most answers. Lower batch_size",
        )
        super().__init__(plan, rank=rank, world_size=world_size, shuffle=shuffle, **loader_options)
        if shared.is_remote:
            self.state_dict()  # its fingerprint is worked out in tasks, so it cannot wait until Ray may be gone

    def __iter__(self) -> Iterator[SampleList]:
        """Runs the next epoch, from its first batch unless a position was just set."""
        yield from map(partial(with_side, side=self._side), super().__iter__())  # a loop would keep its last batch


FEWEST_TO_SHARE = 1 << 18  # triples; fewer take too little memory to be worth a look at other processes
_OPTIONS = ("num_actors", "actor_options", "pool", "buffer_size", "buffer_bytes", "timeout", "device", "fields")


def shared_graph(graph: Any, options: dict[str, Any]) -> SharedGraph:
    """Opens the graph of a loader that has these `loader_options`."""
    for name in options.keys() - set(_OPTIONS):
        hint = "; num_actors is what makes batches in parallel" * (name == "num_workers")
        raise TypeError(f"there is no argument {name!r}, and the loader options are {', '.join(_OPTIONS)}{hint}")
    graph, pool = open_graph(graph), options.get("pool")
    if not isinstance(graph, Store) or sum(graph.splits.values()) < FEWEST_TO_SHARE:
        return SharedGraph(graph)
    has_actors = bool(pool.actors) if isinstance(pool, PartitionPool) else options.get("num_actors") != 0
    is_beside_actors = (is_distributed() or "LOCAL_RANK" in os.environ) and not options.get("actor_options")
    if has_actors and not is_beside_actors and uses_a_cluster():  # so this machine may be too small for the graph
        return SharedGraph(graph, on_node=True, is_remote=True)
    return SharedGraph(graph, on_node=sys.platform == "linux")


def matched_columns(graph: WholeGraph, match: Sequence[str] | None) -> list[str]:
    """The `match` argument as a list without repeats. None stands for the graph's time, if it has one."""
    return list(dict.fromkeys(checked_columns(graph, [TIME] * graph.has_time if match is None else match, "match")))


def checked_id_dtype(dtype: torch.dtype) -> str:
    """NumPy's name for the `dtype` argument."""
    if dtype not in (torch.int64, torch.int32):
        raise ValueError(f"dtype must be torch.int64 or torch.int32, not {dtype!r}")
    return "int64" if dtype == torch.int64 else "int32"


def plain_layout(
    split: str, served: Rows, batch_size: int, drop_last: bool, seed: int, dtype: torch.dtype
) -> PlainLayout:
    """The layout for a loader's arguments, which are checked here."""
    id_dtype = checked_id_dtype(dtype)
    return PlainLayout(
        served.n_rows,
        checks.integer("batch_size", batch_size, 1, 2**62),
        checks.flag("drop_last", drop_last),
        checks.integer("seed", seed),
        id_dtype,
        deals_last_round=split != "train" and not drop_last,
        n_entity=served.n_entity,
    )


_ADVICE = "Lower batch_size or the number of negatives, share the negatives, or use dtype=torch.int32"
_FEATURES_ADVICE = "That is with features for every id. Lower batch_size or the number of negatives, or group them"


@dataclass(frozen=True, eq=False)
class TripleSettings:
    """All that decides a loader's batches, except its negatives. Its plans share the arrays and indexes here."""

    layout: PlainLayout
    served: Rows
    positives: Sequence[Stage]
    corrupt: str
    log_prob: bool
    known: FilterIndex | None
    neighborhoods: Neighborhoods | None
    distinct: bool
    features: Sequence[Stage]
    user_stages: Sequence[UserStage]
    fingerprint: dict[str, Any]
    digests: DataDigests


def triple_plan(settings: TripleSettings, negatives: Any) -> Plan:
    """The plan for these settings and a loader's `negatives` argument."""
    served, given, advice = settings.served, checked_distributions(negatives), _ADVICE
    stages = [*settings.positives, *_negative_stages(settings, given)]
    layout = reduce(PlainLayout.followed_by, stages, settings.layout)
    if settings.neighborhoods:
        stages.append(settings.neighborhoods.around(layout))
        layout, advice = layout.followed_by(stages[-1]), settings.neighborhoods.advice
    elif settings.distinct or settings.features:
        stages.append(Distinct(tuple(layout.entity_fields)))
        layout = layout.followed_by(stages[-1])
        advice = _FEATURES_ADVICE if settings.features else advice
    stages += settings.features
    layout = reduce(PlainLayout.followed_by, settings.features, layout)
    for stage in settings.user_stages:
        stages.append(stage.after(layout))
        layout = layout.followed_by(stages[-1])
    fingerprint = {**settings.fingerprint, **_negative_settings(served, given)}
    is_built_in = not settings.user_stages and not any(isinstance(each, Custom) for each in given)
    return Plan(
        layout,
        stages,
        None,
        served.n_entity,
        lambda: {**fingerprint, **settings.digests.values},
        lambda: advice,
        is_built_in=is_built_in,
    )


def _negative_stages(settings: TripleSettings, given: Sequence[Distribution]) -> Iterator[Stage]:
    if given:
        yield ChooseSides.of(settings.served, settings.corrupt)
    for stage in Negatives.of(settings.served, given, settings.corrupt, settings.log_prob):
        masking = Filter(stage.name, stage.group or 1, settings.known)
        if settings.known and DrawAndFilter.suits(stage):
            yield DrawAndFilter(stage, masking)
        else:
            yield from [stage, masking] if settings.known or stage.columns_per_row else [stage]


def _negative_settings(served: Rows, given: Sequence[Distribution]) -> dict[str, Any]:
    own, is_typed = [each.settings() for each in given], any(isinstance(each, SameType) for each in given)
    return {
        "negatives": list(map(repr, given)),
        **{name: [each.get(name) for each in own] for known in own for name in known},
        "entity_types": compute(digest, served.entity_types) if is_typed else None,
    }
