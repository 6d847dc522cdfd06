"""The loader of flat batches of triples, for one whole embedding table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from raykg import checks
from raykg.batches.stage import Stage
from raykg.graph.whole import check_has_time
from raykg.loading.loader import Loader
from raykg.plain.by_time import batch_by_time
from raykg.plain.distinct import feature_stages
from raykg.plain.negatives import CORRUPTIONS, FilterIndex
from raykg.plain.neighbors import Edges, HiddenEdges, Neighborhoods, check_options, edge_splits
from raykg.plain.plain_loader import matched_columns, plain_layout, shared_graph
from raykg.plain.recipe import DataDigests, TripleSettings, triple_plan
from raykg.plain.rows import Rows
from raykg.plain.triples import Column, RowNumbers, Triples
from raykg.plain.triples import subsampling_weights as weight_column
from raykg.plain.user_stages import checked_stages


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
        positives += [Column(name, served.dtypes[name], values) for name, values in served.split.columns.items()]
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
        if shared.uses_tasks:
            self.state_dict()  # its fingerprint is worked out in tasks, so it cannot wait until Ray may be gone

    def set_negatives(self, negatives: Any) -> None:
        """Replaces the negatives from the next iteration on, for example with hard ones that the model has just found.

        The actors, their indexes, the position and the positives stay as they are. Tables and functions are copied now.
        Under several ranks, call it on each rank's own loader.

        Args:
            negatives: As for the constructor.
        """
        self._replan(negatives)
