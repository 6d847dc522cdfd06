"""Plain batches in NumPy, as a skilled user would make them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

import raykg
from benchmarks.harness.timing import Batch
from raykg.kernels.kernel import Array


class PlainWorkload(NamedTuple):
    batch_size: int
    n_negative: int
    dtype: str
    is_filtered: bool

    def loader(self, graph: raykg.KGDataset, **options: Any) -> raykg.TripleLoader:
        settings = {
            "filter": "train" if self.is_filtered else None,
            "dtype": getattr(torch, self.dtype),
            **options,
        }
        return raykg.TripleLoader(
            graph, batch_size=self.batch_size, negatives=self.n_negative, corrupt="tail", **settings
        )


class NumpyBatches:
    """Its shuffle, and its sorted table of known triples, are made in advance.

    The usual filter searches that table for each negative. The better one finds each row's answers once, and compares.
    """

    def __init__(self, graph: raykg.KGDataset, workload: PlainWorkload, searches_each: bool = False) -> None:
        self._graph, self._triples, self._workload = graph, graph.triples["train"], workload
        self._order = np.random.default_rng(0).permutation(len(self._triples))
        self._unknown = self._search_each if searches_each else self._compare_with_answers
        if workload.is_filtered:
            self._known = np.sort(self._first_key(*self._triples.T[:2]) + self._triples[:, 2])

    def step(self, number: int, rng: np.random.Generator) -> Batch:
        size, n_negative, dtype, is_filtered = self._workload
        first = number * size % (len(self._triples) - size)
        head, relation, tail = self._triples.take(self._order[first : first + size], axis=0).T.astype(dtype, order="C")
        negative = rng.integers(self._graph.n_entity, size=(size, n_negative), dtype=np.dtype(dtype).type)
        batch = {"head": head, "relation": relation, "tail": tail, "negative": negative}
        if is_filtered:
            batch["negative_mask"] = self._unknown(self._first_key(head, relation), negative)
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def _first_key(self, head: Array, relation: Array) -> Array:
        return (head.astype(np.int64) * self._graph.n_relation_type + relation) * self._graph.n_entity

    def _search_each(self, first_keys: Array, negative: Array) -> Array:
        wanted = first_keys[:, None] + negative
        return np.asarray(self._known.take(self._known.searchsorted(wanted), mode="clip") != wanted)

    def _compare_with_answers(self, first_keys: Array, negative: Array) -> Array:
        order = np.argsort(first_keys)  # searches in ascending order share most of their loads
        places = np.empty_like(order)
        places[order] = self._known.searchsorted(first_keys[order])
        mask = negative != (self._known[places] - first_keys).astype(negative.dtype)[:, None]  # every row has an answer
        rows = np.arange(len(places))
        while len(rows):
            places = places + 1
            answers = self._known.take(places, mode="clip") - first_keys[rows]
            has_more = (answers < self._graph.n_entity) & (places < len(self._known))
            rows, places = rows[has_more], places[has_more]
            mask[rows] &= negative[rows] != answers[has_more, None].astype(negative.dtype)
        return mask
