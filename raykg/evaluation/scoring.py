"""Calling the user's `score` function: the options for that, the queries that it gets, and checks on its result."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raykg import checks
from raykg.collation.fields import assemble
from raykg.collation.rebuilding import register_pytree
from raykg.collation.sample_list import Batch, HeadQueries, SampleList, TailQueries
from raykg.evaluation.eval_mode import RefuseTraining, eval_mode
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array
from raykg.loading.devices import checked_device
from raykg.ranks import Ranks, ranks_apart, ranks_together

Score = Callable[[SampleList, Tensor], Tensor]

BATCH_SIZE, CHUNK_SIZE = 256, 4096


@dataclass(frozen=True)
class EvaluationOptions:
    """The options that `evaluate` describes and `predict` shares. Make them with `checked`.

    `filter` is then a tuple of splits, and `device` is None for the CPU.
    """

    filter: Any
    match: tuple[str, ...]
    inverse: bool | None
    fields: tuple[str, ...] | None
    batch_size: int
    chunk_size: int
    world_size: int | None
    group: dist.ProcessGroup | None
    device: torch.device | None
    progress: bool | None

    @classmethod
    def checked(cls, graph: WholeGraph, arguments: Mapping[str, Any]) -> EvaluationOptions:
        """Takes the options from among a call's `arguments`. A bad one is a `TypeError` or a `ValueError`."""
        given = cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})
        all_fields = ("entity", "relation", *graph.extra_dtypes)
        splits = graph.splits if isinstance(given.filter, str) and given.filter == "all" else given.filter
        return dataclasses.replace(
            given,
            filter=() if splits is None else checked_names("filter", splits, graph.splits, "splits"),
            match=checked_names("match", given.match, graph.extra_dtypes, "extra columns"),
            inverse=None if given.inverse is None else checks.flag("inverse", given.inverse),
            fields=None if given.fields is None else checked_names("fields", given.fields, all_fields, "fields"),
            batch_size=checks.integer("batch_size", given.batch_size, 1),
            chunk_size=checks.integer("chunk_size", given.chunk_size, 1),
            world_size=None if given.world_size is None else checks.integer("world_size", given.world_size, 1),
            device=checked_device(given.device),
            progress=None if given.progress is None else checks.flag("progress", given.progress),
        )

    @property
    def common(self) -> dict[str, Any]:
        """The options that ranks which work together must agree on."""
        return {name: getattr(self, name) for name in ("filter", "match", "inverse", "batch_size", "chunk_size")}


def checked_names(argument: str, given: Any, known: Collection[str], what: str) -> tuple[str, ...]:
    """One name or several, without repeats. All must be among the `known` ones, which a message calls `what`."""
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a name or a list of names, not {given!r}")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str) or name not in known:
            found = f"the {what} are {', '.join(map(repr, known))}" if known else f"there are no {what}"
            raise ValueError(f"{argument} names {name!r}, but {found}")
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class RankingQueries:
    """Queries that all ask for the same side.

    Attributes:
        side: "tail" or "head", the end that is asked for.
        entity: [query], the global id of the end that is given.
        relation: [query], never an inverse.
        extra: The values of extra columns, each [query].
    """

    side: str
    entity: Array
    relation: Array
    extra: Mapping[str, Array]

    @classmethod
    def of_triples(cls, side: str, triples: Array, extra: Mapping[str, Array]) -> tuple[RankingQueries, Array]:
        """The queries for one side of `triples` [triple, 3], and their answers [triple]."""
        head, relation, tail = triples.T
        given, answers = (head, tail) if side == "tail" else (tail, head)
        return cls(side, given, relation, extra), answers

    def __len__(self) -> int:
        return len(self.entity)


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
            raise TypeError(f"score must be a function of queries and candidates, not {type(score).__name__}")
        self._score, self._graph, self._options, self._ranks = score, graph, options, ranks
        self._must_go_on = is_divided and ranks.size > 1
        self._error: Exception | None = None
        self._device_of_scores = options.device
        self._sides_called: set[str] = set()
        self.has_read_side = False

    @contextlib.contextmanager
    def running(self, title: str, n_queries: int, asks_for_heads: bool) -> Iterator[None]:
        """Turns training off, draws the bar on the first rank, and raises any rank's error on all of them."""
        self._must_read_side = asks_for_heads and self._options.inverse is None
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
        shape, device = (len(rows), candidates.shape[-1]), self._options.device
        # Only each side's first call is watched, since that turns off torch's fused layers. After an error all are.
        is_watched = queries.side not in self._sides_called or self._error is not None
        self._sides_called.add(queries.side)
        try:
            inputs = self._batch(queries, rows), on_device(candidates.astype(np.int64), device)
            with RefuseTraining() if is_watched else contextlib.nullcontext():
                scores = self._score(*inputs)
            if not isinstance(scores, Tensor) or scores.is_complex():
                found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
                raise TypeError(f"score must return a tensor of real numbers, not {found}")
            if scores.shape != shape:
                raise ValueError(
                    f"score must return the shape {list(shape)}, a row for each query and a column for each "
                    f"candidate, but it returned {list(scores.shape)} for the batch that starts with the query "
                    f"{self._describe(queries, rows[0])}"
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
            advice = "If training has diverged, lower the learning rate; to rule out a candidate, score it -inf"
            self._fail(ValueError(f"score returned NaN for the query {query}, and NaN has no rank. {advice}"))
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

    def _batch(self, queries: RankingQueries, rows: Array) -> SampleList:
        """Every call gets new tensors, so `score` may change them."""
        options = self._options
        is_inverted = bool(options.inverse) and queries.side == "head"
        fields = {
            "entity": queries.entity[rows].astype(np.int64),
            "relation": queries.relation[rows].astype(np.int64) + is_inverted * self._graph.n_relation_type,
            **{name: values[rows] for name, values in queries.extra.items()},
        }
        wanted = fields if options.fields is None else options.fields
        tensors = {name: on_device(fields[name], options.device) for name in wanted if name in fields}
        return assemble(TailsToScore if is_inverted or queries.side == "tail" else HeadsToScore, tensors, {})

    def _describe(self, queries: RankingQueries, row: int) -> str:
        """Such as `('aspirin', 'treats', ?), in row 7`."""
        entity, relation = (
            str(ids[row]) if labels is None else repr(labels[int(ids[row])])
            for ids, labels in [
                (queries.entity, self._graph.entity_dict),
                (queries.relation, self._graph.relation_dict),
            ]
        )
        query = f"({entity}, {relation}, ?)" if queries.side == "tail" else f"(?, {relation}, {entity})"
        return f"{query}, in row {row}"


def has_nan(scores: Tensor) -> Tensor:
    """bool [row]. A maximum passes NaN on, and unlike a sum it makes none out of infinities."""
    return scores.amax(1).isnan() if scores.shape[1] else scores.new_zeros(len(scores), dtype=torch.bool)


def on_device(values: Array, device: torch.device | None) -> Tensor:
    """A copy to CUDA is queued behind the device's work, and the host does not wait for that."""
    tensor = torch.from_numpy(values)
    return tensor if device is None else tensor.to(device, non_blocking=device.type == "cuda")
