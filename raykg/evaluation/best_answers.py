"""Finding the best k answers among scores that arrive in chunks, on any device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raykg.evaluation.rivals import Chunk
from raykg.evaluation.scoring import on_device
from raykg.kernels.kernel import Array


class Facts(NamedTuple):
    """Answers, one a row. `query` is the row of the query that each answers."""

    query: Array
    entity: Array
    score: Array


class BestAnswers:
    """The best k answers to each query, or `overall` to all together, among the scores that it is offered.

    The k-th best so far is a floor for later scores. Nearly all fall below it, and cost just one comparison.

    Attributes:
        finished: The answers from the batches that are finished, in parts.
    """

    def __init__(self, n_queries: int, k: int, overall: bool) -> None:
        self._k, self._overall, self._floors = k, overall, np.full(1 if overall else n_queries, -np.inf)
        self._found: list[Facts] = []
        self._n_found = 0
        self.finished = [Facts(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float64))]

    def offer(self, rows: Array, chunk: Chunk, scores: Tensor) -> None:
        """Takes the scores [row, column] of one chunk of a batch."""
        scores = scores.contiguous()
        floors = self._floors[np.zeros_like(rows) if self._overall else rows]
        is_kept = _reaches(scores, torch.from_numpy(floors).to(scores.dtype), chunk.excluded)
        enough = 2 * self._k * (1 if self._overall else len(rows))
        if _count(is_kept) > enough:
            is_kept = _best_cells(scores, is_kept, self._k, self._overall)
        cells = _places(is_kept)
        row, column = np.divmod(cells, scores.shape[1])
        values = scores.take(on_device(cells, scores.device)).cpu().numpy()
        self._found.append(Facts(rows[row], chunk.entities[column], values))
        self._n_found += len(cells)
        if self._n_found >= enough or (self._n_found >= enough // 2 and len(self._found) == 1):
            self._prune()

    def finish_batch(self) -> None:
        """Sets aside the answers to the batch's queries, unless later batches compete with them."""
        if self._overall:
            self.finished[1:] = self._found
        else:
            self.finished += self._found
            self._found, self._n_found = [], 0

    def of(self, parts: Iterable[Iterable[Facts]]) -> tuple[Facts, Array]:
        """The best of some facts in order, and their ranks from 1. Ties go to the earlier query, then the lower id."""
        query, entity, score = map(np.concatenate, zip(*(facts for part in parts for facts in part)))
        order = np.lexsort((entity, query, -score) if self._overall else (entity, -score, query))
        ranks = np.arange(1, len(order) + 1) - (0 if self._overall else query[order].searchsorted(query[order]))
        order = order[ranks <= self._k]
        return Facts(query[order], entity[order], score[order]), ranks[ranks <= self._k]

    def _prune(self) -> None:
        facts, ranks = self.of([self._found])
        is_last = ranks == self._k
        self._floors[np.zeros(is_last.sum(), int) if self._overall else facts.query[is_last]] = facts.score[is_last]
        self._found, self._n_found = [facts], len(ranks)


def _best_cells(scores: Tensor, is_kept: Tensor, k: int, overall: bool) -> Tensor:
    """Keeps only the best k of each row's kept cells, or `overall` of all. Of equal ones, the first are the best."""
    if overall:
        scores, is_kept = scores.view(1, -1), is_kept.view(1, -1)
    last = scores.masked_fill(~is_kept, -torch.inf).topk(k, sorted=False).values.amin(1, keepdim=True)
    is_kept = is_kept & (scores >= last)
    if _count(is_kept) > 2 * k * len(scores):
        is_tied = is_kept & (scores == last)
        is_kept &= ~is_tied | (is_tied.cumsum(1) <= k)
    return is_kept


# On a CPU, NumPy does each of the next three several times as fast as torch.


def _reaches(scores: Tensor, floors: Tensor, excluded: Array) -> Tensor:
    if scores.device.type == "cpu":
        marks = torch.from_numpy(scores.numpy() >= floors.numpy()[:, None])
    else:
        marks = scores >= floors.to(scores.device)[:, None]
    marks.view(-1).index_fill_(0, on_device(excluded, scores.device), False)
    return marks


def _count(marks: Tensor) -> int:
    return int(np.count_nonzero(marks.numpy()) if marks.device.type == "cpu" else marks.count_nonzero())


def _places(marks: Tensor) -> Array:
    return np.flatnonzero(marks.numpy()) if marks.device.type == "cpu" else marks.view(-1).nonzero()[:, 0].cpu().numpy()
