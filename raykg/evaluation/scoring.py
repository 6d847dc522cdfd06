"""Calling the user's `score` function: the queries or triples that it gets, and checks on its result."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from raykg.collation.fields import assemble, register_pytree
from raykg.collation.sample_list import Batch, HeadQueries, SampleList, TailQueries
from raykg.evaluation.arguments import EvaluationOptions
from raykg.evaluation.eval_mode import RefuseMistakes, eval_mode
from raykg.evaluation.known import RankingQueries
from raykg.evaluation.rivals import Chunk
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array
from raykg.ranks import Ranks, ranks_apart, ranks_together

Score = Callable[..., Tensor]
"""`score(queries, candidates)`, or if it is pairwise, `score(triples)`."""

_NAN_ADVICE = "If training has diverged, lower the learning rate; to rule out a candidate, score it -inf"


class _WatchedBatch(Batch):
    """The `queries` that `score` gets. Reading its `side`, or a copy's, is noted."""

    @property
    def side(self) -> Any:
        """The end to predict: "tail" or "head"."""
        for scorer in _running:
            scorer.has_read_side = True
        return self._side


class TailsToScore(_WatchedBatch, TailQueries):
    """Queries for tails."""


class HeadsToScore(_WatchedBatch, HeadQueries):
    """Queries for heads."""


register_pytree(TailsToScore, keep_notes=True)
register_pytree(HeadsToScore, keep_notes=True)
# A batch cannot carry its scorer along, since torch rebuilds batches from their fields.
_running: list[Scorer] = []


class Scorer:
    """Wraps `score` for one evaluation or prediction, which goes inside `running`.

    If the ranks divide the candidates, `score` may exchange rows between them. A rank that has failed then goes on
    calling it, and raises its error at the end, or the others would wait for ever.
    """

    def __init__(
        self, score: Score, graph: WholeGraph, options: EvaluationOptions, ranks: Ranks, is_divided: bool
    ) -> None:
        if not callable(score):
            takes = "triples" if options.pairwise else "queries and candidates"
            raise TypeError(f"score must be a function of {takes}, not {type(score).__name__}")
        self._score, self._graph, self._options, self._ranks = score, graph, options, ranks
        self._must_go_on = is_divided and ranks.size > 1
        self._error: Exception | None = None
        self._device_of_scores = options.device
        self._sides_called: set[str] = set()
        self.has_read_side = False

    @contextlib.contextmanager
    def running(self, title: str, n_queries: int, asks_for_heads: bool) -> Iterator[None]:
        """Turns training off, draws the bar on the first rank, and raises any rank's error on all of them."""
        self._must_read_side = asks_for_heads and self._options.inverse is None and not self._options.pairwise
        in_notebook, is_drawn = "ipykernel" in sys.modules, self._options.progress
        if is_drawn is None:
            is_drawn = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        is_drawn = is_drawn and self._ranks.rank == 0
        tqdm = importlib.import_module("tqdm.auto" if is_drawn and in_notebook else "tqdm").tqdm
        self._bar = tqdm(desc=title, total=n_queries, unit="query", leave=False, disable=not is_drawn)
        with self._ranks.failing_together(), self._bar, torch.no_grad(), contextlib.ExitStack() as stack:
            stack.enter_context(eval_mode(self._score))
            stack.enter_context(ranks_together(self._ranks) if self._must_go_on else ranks_apart())
            _running.append(self)
            stack.callback(_running.remove, self)
            yield
            if self._error:
                raise self._error

    def __call__(self, queries: RankingQueries, rows: Array, candidates: Array) -> Tensor:
        """Scores some rows of `queries` against global ids, [column] or [row, column].

        Returns:
            [row, column], as float32 or float64, which hold the scores exactly. It may be the user's own tensor.
        """
        is_inverted = bool(self._options.inverse) and queries.side == "head"
        relation = queries.relation[rows].astype(np.int64) + is_inverted * self._graph.n_relation_type
        kind = TailsToScore if is_inverted or queries.side == "tail" else HeadsToScore
        batch = self._batch(kind, {"entity": queries.entity[rows], "relation": relation}, queries, rows)
        inputs = batch, on_device(candidates.astype(np.int64), self._options.device)
        return self._call(inputs, (len(rows), candidates.shape[-1]), queries, rows[0])

    def triples(self, queries: RankingQueries, rows: Array, answers: Array) -> Tensor:
        """float64 [row], on the CPU: a pairwise `score` of each row's query with that answer. Rows may repeat."""
        parts, size = [], self._options.batch_size
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            ends = queries.entity[some], answers[start : start + size]
            head, tail = ends if queries.side == "tail" else ends[::-1]
            ids = {"head": head, "relation": queries.relation[some], "tail": tail}
            # A copy, since `score` may write its next result into the same tensor.
            parts.append(
                self._call([self._batch(SampleList, ids, queries, some)], (len(some),), queries, some[0]).clone()
            )
        scores = (torch.cat(parts).cpu() if parts else torch.empty(0)).double()
        if len(bad := np.flatnonzero(np.isnan(scores.numpy()))):
            triple = self._describe(queries, rows[bad[0]], answers[bad[0]])
            raise ValueError(f"score returned NaN for the triple {triple}. {_NAN_ADVICE}")
        return scores

    def pairwise(self, queries: RankingQueries, rows: Array, chunk: Chunk, first: Array | None = None) -> Tensor:
        """float64 [row, column], from a pairwise `score`. It is not asked about the excluded cells, which hold 0.

        `first` [row] has the entities of one more column, before those of `chunk`.
        """
        is_asked = np.ones((len(rows), chunk.entities.shape[-1]), np.bool_)
        is_asked.reshape(-1)[chunk.excluded] = False
        entities = np.broadcast_to(chunk.entities, is_asked.shape)
        if first is not None:
            entities, is_asked = np.column_stack([first, entities]), np.insert(is_asked, 0, True, axis=1)
        asked = np.repeat(rows, is_asked.sum(axis=1)), entities[is_asked]
        scores = np.zeros(is_asked.shape)
        scores[is_asked] = self.triples(queries, *asked).numpy()
        return torch.from_numpy(scores)

    def _call(self, inputs: Any, shape: tuple[int, ...], queries: RankingQueries, first_row: int) -> Tensor:
        # Only each side's first call is watched, since that turns off torch's fused layers. After an error all are.
        is_watched = queries.side not in self._sides_called or self._error is not None
        self._sides_called.add(queries.side)
        entity_ids = [inputs[0][name] for name in ("entity", "head", "tail") if name in inputs[0]] + list(inputs[1:])
        try:
            with RefuseMistakes(entity_ids) if is_watched else contextlib.nullcontext():
                scores = self._score(*inputs)
            if not isinstance(scores, Tensor) or scores.is_complex():
                found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
                raise TypeError(f"score must return a tensor of real numbers, not {found}")
            if scores.shape != shape:
                axes = "a row for each query and a column for each candidate" if shape[1:] else "one for each triple"
                raise ValueError(
                    f"score must return the shape {list(shape)}, {axes}, but it returned {list(scores.shape)} for the "
                    f"batch that starts with the query {self._describe(queries, first_row)}"
                )
        except Exception as error:
            self._fail(error)
        if self._error:
            return torch.zeros(shape, device=self._device_of_scores)
        self._device_of_scores = scores.device
        is_wide = scores.dtype == torch.float64 or not scores.is_floating_point()
        return scores.detach().to(torch.float64 if is_wide else torch.float32)

    def finish_batch(self, queries: RankingQueries, rows: Array, had_nan: Array) -> None:
        """Moves the bar on. Fails if any of `rows` had a NaN among its scores, or `score` takes heads for tails."""
        self._bar.update(len(rows))
        if had_nan.any():
            query = self._describe(queries, rows[had_nan.argmax()])
            self._fail(ValueError(f"score returned NaN for the query {query}, and NaN has no rank. {_NAN_ADVICE}"))
        if self._must_read_side and not self.has_read_side:
            self._fail(
                ValueError(
                    "score did not read queries.side, so it would score head queries as if they asked for tails. "
                    "Give inverse=True if the model was trained with inverse relations, or inverse=False if it is "
                    "symmetric, as DistMult is. Any other model must look at queries.side"
                )
            )

    def _fail(self, error: Exception) -> None:
        if not self._must_go_on:
            raise error
        if self._error is None:
            # Said now, since a rank whose `score` failed before its exchange is out of step whatever it does.
            logging.getLogger(__name__).error("%r; this rank goes on calling score until the others finish", error)
            self._error = error

    def _batch(
        self, kind: type[SampleList], ids: Mapping[str, Array], queries: RankingQueries, rows: Array
    ) -> SampleList:
        """`ids` and the rows' extra columns. Every call gets new tensors, so `score` may change them."""
        fields = {name: values.astype(np.int64) for name, values in ids.items()}
        fields.update({name: values[rows] for name, values in queries.extra.items()})
        wanted, device = fields if self._options.fields is None else self._options.fields, self._options.device
        return assemble(kind, {name: on_device(fields[name], device) for name in wanted if name in fields}, {})

    def _describe(self, queries: RankingQueries, row: int, answer: int | None = None) -> str:
        """Such as `('aspirin', 'treats', ?), in row 7`."""
        entities, relations = self._graph.entity_dict, self._graph.relation_dict
        parts = [
            "?" if each is None else str(each) if labels is None else repr(labels[int(each)])
            for each, labels in [
                (queries.entity[row], entities),
                (queries.relation[row], relations),
                (answer, entities),
            ]
        ]
        number = row if queries.split_rows is None else queries.split_rows[row]
        return f"({', '.join(parts if queries.side == 'tail' else parts[::-1])}), in row {number}"


def has_nan(scores: Tensor) -> Tensor:
    """bool [row]. A maximum passes NaN on, and unlike a sum it makes none out of infinities."""
    return scores.amax(1).isnan() if scores.shape[1] else scores.new_zeros(len(scores), dtype=torch.bool)


def on_device(values: Array, device: torch.device | None) -> Tensor:
    """A copy to CUDA is queued behind the device's work, and the host does not wait for that."""
    tensor = torch.from_numpy(values)
    return tensor if device is None else tensor.to(device, non_blocking=device.type == "cuda")
