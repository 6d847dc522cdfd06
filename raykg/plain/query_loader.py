"""The loader for k-vs-all training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from raykg import checks
from raykg.batches.plan import Plan
from raykg.collation.sample_list import SampleList, with_side
from raykg.graph.whole import SIDES
from raykg.loading.loader import Loader
from raykg.plain.answers import QueryFields, QueryTable, query_table
from raykg.plain.plain_loader import matched_columns, plain_layout, shared_graph
from raykg.plain.recipe import DataDigests
from raykg.plain.rows import Rows, compute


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
        if shared.uses_tasks:
            self.state_dict()  # its fingerprint is worked out in tasks, so it cannot wait until Ray may be gone

    def __iter__(self) -> Iterator[SampleList]:
        """Runs the next epoch, from its first batch unless a position was just set."""
        yield from map(partial(with_side, side=self._side), super().__iter__())  # a loop would keep its last batch
