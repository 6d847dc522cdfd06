"""A graph's triples as tensors for a model: all its edges, or the rows before a time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.whole import WholeGraph, check_has_time, history_splits, listed_splits
from raykg.ids.times import TIME, as_ticks, checked_window

if TYPE_CHECKING:  # Actors hold graphs, and never import torch.
    import torch

    from raykg.collation.sample_list import SampleList

# For each graph and split, the history's triples and times, in order of time. Kept here, they are never pickled.
_IN_ORDER: weakref.WeakKeyDictionary[Any, dict[str, tuple[NDArray[Any], NDArray[Any]]]] = weakref.WeakKeyDictionary()


class EdgesAndHistory:
    """The methods that `KGDataset` and `Store` share, which need only what a `WholeGraph` has."""

    def edges(self, split: str | Sequence[str] = "train") -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a whole split as edges, for a model that passes messages over all of them.

        Args:
            split: A split's name, or a list of names, whose T triples are joined in that order.

        Returns:
            `edge_index`, int64 [2, 2T], with the sources and the destinations; and `edge_type`, int64 [2T]. Edge i is
            triple i, from head to tail. Edge T + i is its inverse, whose type is higher by `n_relation_type`.
        """
        import torch

        graph = cast(WholeGraph, self)
        triples = [graph.read_triples(name) for name in listed_splits(graph, split, "split")]
        head, relation, tail = np.concatenate(triples, dtype=np.int64).T
        edge_index = np.concatenate([head, tail, tail, head]).reshape(2, -1)
        edge_type = np.concatenate([relation, relation + graph.n_relation_type])
        return torch.from_numpy(edge_index), torch.from_numpy(edge_type)

    def history(self, split: str, before: Any, window: float | None = None) -> SampleList:
        """Returns the rows with `before - window <= time < before`. The first call for a split sorts its history.

        Args:
            split: Whose history to search: train's is train, valid's is train and valid, and test's is all three. Any
                other split's is train.
            before: A tick, or a date as text or `datetime`.
            window: A number of ticks. By default, the whole past.

        Returns:
            `head`, `relation`, `tail` and `time`, each [row], in order of time and then of row.

        Raises:
            ValueError: The graph has no time, or `before` is a date that its `time_unit` cannot hold.
        """
        import torch

        from raykg.collation.sample_list import SampleList

        graph = cast(WholeGraph, self)
        check_has_time(graph, "history")
        end = as_ticks("before", before, graph.time_unit)
        if end.size != 1:
            raise ValueError(f"before must be one time, such as batch.time[0], not {end.size} of them")
        known = _IN_ORDER.setdefault(self, {})
        if checks.choice("split", split, graph.splits) not in known:
            known[split] = _in_order_of_time(graph, history_splits(graph, split))
        triples, times = known[split]
        reach = checked_window(window, np.result_type(times.dtype, end.dtype))
        rows = slice(0 if window is None else _n_before(times, end.item() - reach), _n_before(times, end.item()))
        fields = *triples[rows].T.astype(np.int64, order="C"), times[rows].copy()
        return SampleList(dict(zip(("head", "relation", "tail", TIME), map(torch.from_numpy, fields))))


def _in_order_of_time(graph: WholeGraph, splits: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    times = np.concatenate([graph.read_column(split, TIME) for split in splits])
    order = np.argsort(times, kind="stable")
    return np.concatenate([graph.read_triples(split) for split in splits]).take(order, axis=0), times[order]


def _n_before(times: NDArray[Any], limit: float) -> int:
    """The limit takes the times' dtype, or else NumPy would convert all of them to its own."""
    if times.dtype.kind == "i":
        limit = min(max(math.ceil(limit), -(2**63)), 2**63 - 1)
    return int(times.searchsorted(times.dtype.type(limit)))
