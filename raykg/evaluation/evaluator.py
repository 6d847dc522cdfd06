"""Ranking a split's true answers among their rivals."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from raykg import checks
from raykg.evaluation.arguments import (
    BATCH_SIZE,
    CHUNK_SIZE,
    EvaluationOptions,
    as_list,
    candidates_for,
    check_suits_both_sides,
    checked_ids,
    checked_names,
    ids_or_labels,
)
from raykg.evaluation.known import ABSENT, RankingQueries, find, find_known_answers
from raykg.evaluation.result import EvaluationResult
from raykg.evaluation.rivals import CandidateList, GivenRivals, ListedRivals, batches_by
from raykg.evaluation.scoring import Score, Scorer, has_nan, on_device
from raykg.graph.whole import check_has_time
from raykg.ids.times import TIME
from raykg.kernels.kernel import Array, kernel
from raykg.loading.devices import checked_device
from raykg.ranks import Ranks
from raykg.store.store import open_graph

_SIDES = ("tail", "head")
_WEIGHT_OF_A_TIE = {"optimistic": 0.0, "realistic": 0.5, "pessimistic": 1.0}


def evaluate(
    score: Score,
    graph: Any,
    split: str = "test",
    *,
    sides: Iterable[str] = _SIDES,
    relations: Any = None,
    rows: ArrayLike | Tensor | None = None,
    candidates: Any = "all",
    ties: str = "realistic",
    own_entities: ArrayLike | Tensor | None = None,
    filter: str | Iterable[str] | None = "all",
    match: Iterable[str] | None = None,
    by_time: bool = False,
    inverse: bool | None = None,
    pairwise: bool = False,
    fields: Iterable[str] | None = None,
    batch_size: int = BATCH_SIZE,
    chunk_size: int = CHUNK_SIZE,
    world_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | int | None = None,
    progress: bool | None = None,
) -> EvaluationResult:
    """Ranks the true tail and the true head of every triple in a split.

    Under torch.distributed, all ranks call it, and all get the whole result. They share out the queries, or with
    `own_entities`, the candidates.

    Args:
        score: `score(queries, candidates)` returns a tensor [B, C] on any device; higher is better. `queries` has
            `entity`, the end that is given, and `relation`, both int64 [B], and the graph's extra columns.
            `queries.side`, "tail" or "head", is the end to predict. `candidates` is int64 [C], or [B, C] if they are
            "given". It runs under `torch.no_grad()`, with its modules in eval mode; each gets its mode back.
        graph: A `KGDataset`, a `Store`, or the path of either.
        split: The triples to rank.
        sides: The ends to predict.
        relations: Rank only the triples of these relations, given by label or id.
        rows: Rank only these rows of the split, given as indices, in this order. The filter stays whole.
        candidates: "all" entities; "type", those of the true answer's type; a type's name; a list of ids or labels, of
            which a repeated one counts once; or "given", the split's `neg_heads` and `neg_tails`. As in OGB, all given
            ones are rivals, even the true answer, and `filter` does not apply. A dict has any of these for "head" and
            for "tail", the ends to predict. A type or a list that suits only one of two sides is refused.
        ties: With g rivals scored higher and e the same, the rank is 1 + g if "optimistic", 1 + g + e if
            "pessimistic", and their mean if "realistic".
        own_entities: The ids of this rank's part of a `ShardedEmbedding`. Each rank then scores every query against
            its own. All call `score` equally often, so it may use `lookup`.
        filter: The known triples: a split's name, a list of names, or by default "all". A
            query's known answers are no rivals. None gives raw ranks. The true answer is never its own rival.
        match: Extra columns in which a known triple must equal the query too. By default ["time"] on a graph with a
            time, and otherwise none.
        by_time: Give each batch the queries of one time, in ascending time, with both sides before the next time.
        inverse: True asks for the head of (?, r, t) as the tail of (t, r + `n_relation_type`, ?), and still
            reports it as a head. False asks for it as it is. If neither is given, `score` must read `queries.side`,
            or heads are refused.
        pairwise: Call `score(triples)` instead, with `head`, `relation`, `tail` and the extra columns, for scores [B].
            It is asked only for each query's answer and rivals, `batch_size` at a time. `inverse` does not apply.
        fields: The fields that `queries` has. By default all.
        batch_size: The most queries in a call; by default 256.
        chunk_size: A call gets the batch's true answers, and at most this many more candidates; by default
            4,096. Memory follows `batch_size * chunk_size`.
        world_size: 1 keeps the work to the calling rank.
        group: The ranks that evaluate together. By default all.
        device: Where to put `queries` and `candidates`. By default the CPU.
        progress: Whether to draw a bar. By default, in a terminal or a notebook.

    Raises:
        ValueError: An argument is bad, or `score` returned NaN or the wrong shape. The message names the query.
        RuntimeError: Another rank failed in some other way.
    """
    arguments = {name: value for name, value in locals().items() if name != "score"}
    with Ranks(group, world_size, checked_device(device)).failing_together():
        evaluator = Evaluator(**arguments)
    return evaluator(score)


class _Side(NamedTuple):
    """All that is needed to rank one end of the triples."""

    queries: RankingQueries
    answers: Array
    candidates: CandidateList
    rivals: ListedRivals | GivenRivals


class Evaluator:
    """`evaluate` for many calls: it finds the known answers once, and `evaluator(score)` then ranks the split.

    The arguments are those of `evaluate`. Making one involves no other rank, and it can be pickled.
    """

    def __init__(
        self,
        graph: Any,
        split: str = "test",
        *,
        sides: Iterable[str] = _SIDES,
        relations: Any = None,
        rows: ArrayLike | Tensor | None = None,
        candidates: Any = "all",
        ties: str = "realistic",
        own_entities: ArrayLike | Tensor | None = None,
        filter: str | Iterable[str] | None = "all",
        match: Iterable[str] | None = None,
        by_time: bool = False,
        inverse: bool | None = None,
        pairwise: bool = False,
        fields: Iterable[str] | None = None,
        batch_size: int = BATCH_SIZE,
        chunk_size: int = CHUNK_SIZE,
        world_size: int | None = None,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        progress: bool | None = None,
    ) -> None:
        self._graph = graph = open_graph(graph)
        self._split = checks.choice("split", split, graph.splits)
        self._ties = checks.choice("ties", ties, _WEIGHT_OF_A_TIE)
        self._options = EvaluationOptions.checked(graph, locals())
        self._by_time = checks.flag("by_time", by_time)
        if by_time:
            check_has_time(graph, "by_time")
        sides = checked_names("sides", sides, _SIDES, "sides")
        if not sides:
            raise ValueError("sides must name 'tail', 'head' or both")
        kinds, ids = zip(*(candidates_for(graph, candidates, side) for side in sides))

        triples = graph.read_triples(split)
        extra = {name: graph.read_column(split, name) for name in graph.extra_dtypes}
        chosen = self._chosen_rows(triples, relations, rows)
        if chosen is not None:
            triples, extra = triples[chosen], {name: values[chosen] for name, values in extra.items()}
        if ids[0] is not None and len(sides) > 1 and not isinstance(candidates, Mapping):
            check_suits_both_sides(graph, triples, ids[0])
        self._sides = [
            self._side(*RankingQueries.of_triples(side, triples, extra, chosen), kind, its_ids, own_entities)
            for side, kind, its_ids in zip(sides, kinds, ids)
        ]
        self._common: dict[str, Any] = {
            "graph or split": zlib.crc32(triples.data),
            "sides": sides,
            "candidates": [kind if its_ids is None else "" for kind, its_ids in zip(kinds, ids)],
            "ties": ties,
            "by_time": self._by_time,
        }

    def __call__(self, score: Score) -> EvaluationResult:
        """Ranks the split with `score`, as `evaluate` does."""
        options, first = self._options, self._sides[0]
        ranks = Ranks(options.group, options.world_size, options.device)
        ranks.agree({**self._common, **options.common})
        longest = [side.candidates.longest_by_type(ranks) for side in self._sides]
        batches = self._batches() if first.candidates.is_divided else self._batches()[ranks.rank :: ranks.size]

        counts = np.zeros((len(self._sides), 2, len(first.queries)), np.int64)  # [side, higher or equal, triple]
        scorer = Scorer(score, self._graph, options, ranks, first.candidates.is_divided)
        with scorer.running(self._split, sum(len(rows) for _, rows in batches), "head" in self._common["sides"]):
            for i, rows in batches:
                counts[i][:, rows] = self._count_batch(scorer, self._sides[i], rows, longest[i])
        by_side = {
            side.queries.side: 1.0 + higher + _WEIGHT_OF_A_TIE[self._ties] * equal
            for side, (higher, equal) in zip(self._sides, ranks.sum(counts))
        }
        return EvaluationResult(by_side, first.queries.relation, self._graph.relation_dict, self._split)

    def __repr__(self) -> str:
        sides = " and ".join(f"{side.queries.side}s" for side in self._sides)
        return f"<Evaluator of the {sides} of {len(self._sides[0].queries):,} triples in {self._split!r}>"

    def _chosen_rows(self, triples: Array, relations: Any, rows: Any) -> Array | None:
        """The rows of the split to rank, or None for all."""
        if not len(triples):
            raise ValueError(f"the split {self._split!r} has no triples to rank")
        chosen = None if rows is None else checked_ids("rows", rows, len(triples))
        if chosen is not None and not len(chosen):
            raise ValueError("rows must have at least one index")
        if relations is None:
            return chosen
        wanted = as_list("relations", list(relations) if isinstance(relations, (set, frozenset)) else relations)
        ids = ids_or_labels("relations", wanted, self._graph.relation_dict, self._graph.n_relation_type)
        is_wanted = np.isin(triples[:, 1], ids)
        chosen = np.flatnonzero(is_wanted) if chosen is None else chosen[is_wanted[chosen]]
        if not len(chosen):
            among = "" if rows is None else " among the chosen rows"
            raise ValueError(f"the split {self._split!r} has no triples of the relations {wanted}{among}")
        return chosen

    def _side(self, queries: RankingQueries, answers: Array, kind: str, ids: Array | None, own: Any) -> _Side:
        graph, options, side = self._graph, self._options, queries.side
        if ids is not None and kind == "named type" and (find(ids, answers) == ABSENT).all():
            raise ValueError(
                f"no true {side} is of the type that candidates gives for {side}s, so the ranks would mean nothing; "
                "the keys of candidates={'head': ..., 'tail': ...} are the ends to predict"
            )
        listed = CandidateList(graph.n_entity, ids, own, graph.entity_types if kind == "type" else None)
        if kind != "given":
            triples = (chunk for split in options.filter for chunk in graph.iter_triples(split, options.match))
            known = find_known_answers(queries, triples, options.match, listed.places_of)
            return _Side(queries, answers, listed, ListedRivals(listed, known, answers))
        given = graph.read_candidates(self._split, side)
        if given is None or not given.size:
            raise ValueError(
                f"candidates='given' needs neg_{side}s for the split {self._split!r}, and the graph has none; "
                f"leave {side!r} out of sides, or choose other candidates"
            )
        given = given if queries.split_rows is None or len(given) == 1 else given[queries.split_rows]
        return _Side(queries, answers, listed, GivenRivals(given, listed, answers))

    def _batches(self) -> list[tuple[int, Array]]:
        """Each batch's side, by its place, and its rows. Its true answers are of one type, if types matter."""
        times = [self._sides[0].queries.extra[TIME]] if self._by_time else []
        batches = [
            (i, rows)
            for i, side in enumerate(self._sides)
            for rows in batches_by([*times, side.candidates.types_of(side.answers)], self._options.batch_size)
        ]
        return sorted(batches, key=lambda batch: times[0][batch[1][0]]) if times else batches

    def _count_batch(self, scorer: Scorer, side: _Side, rows: Array, longest: Array) -> Array:
        """int64 [2, row]: how many of this rank's rivals score higher than the true answer, and how many the same."""
        queries, answers, total = side.queries, side.answers[rows], torch.tensor(0)
        entity_type = int(side.candidates.types_of(answers[:1])[0])
        for i, chunk in enumerate(side.rivals.chunks(rows, entity_type, longest, self._options.chunk_size)):
            if self._options.pairwise:  # An answer goes among its first rivals, so that calls of one size round both.
                scores = scorer.pairwise(queries, rows, chunk, None if i else answers)
                if not i:
                    true = scores[:, 0]
            else:  # Every call starts with the true answers, since another call could round their scores differently.
                is_shared = chunk.entities.ndim == 1
                columns = np.concatenate([answers if is_shared else answers[:, None], chunk.entities], -1)
                scores = scorer(queries, rows, columns)
                true = scores.diagonal() if is_shared else scores[:, 0]
            count = count_on_cpu if scores.device.type == "cpu" else count_in_torch
            total = total + count(scores, true, scores.shape[1] - chunk.entities.shape[-1], chunk.excluded)
        counts: Array = total.cpu().numpy()
        scorer.finish_batch(queries, rows, counts[2] > 0)
        return counts[:2]


def count_in_torch(scores: Tensor, true: Tensor, start: int, excluded: Array) -> Tensor:
    """int64 [3, row]: how many rivals score higher than `true`, how many the same, and above 0 if any score is NaN.

    `scores` is [row, column], on any device. The rivals are its columns from `start` on, less the `excluded` cells.
    """
    true, rivals, cells = true.unsqueeze(1), scores[:, start:], on_device(excluded, scores.device)
    marks = ((rivals > true).contiguous(), (rivals == true).contiguous())
    counts = [mark.view(-1).index_fill_(0, cells, False).view(mark.shape).sum(1) for mark in marks]
    return torch.stack([*counts, (has_nan(true) | has_nan(rivals)).long()])


def count_on_cpu(scores: Tensor, true: Tensor, start: int, excluded: Array) -> Tensor:
    """As `count_in_torch`, in one pass where that takes five."""
    return torch.from_numpy(_count(scores.contiguous().numpy(), true.numpy().copy(), start, excluded))


@kernel
def _count(scores: Array, true: Array, start: int, excluded: Array) -> Array:
    counts = np.empty((3, len(scores)), np.int64)
    for row in range(len(scores)):
        rivals, own = scores[row, start:], true[row]
        higher, equal, n_nan = 0, 0, int(own != own)
        for column in range(len(rivals)):
            higher += rivals[column] > own
            equal += rivals[column] == own
            n_nan += rivals[column] != rivals[column]
        counts[0, row], counts[1, row], counts[2, row] = higher, equal, n_nan
    for cell in excluded:
        row, column = divmod(cell, scores.shape[1] - start)
        counts[0, row] -= scores[row, start + column] > true[row]
        counts[1, row] -= scores[row, start + column] == true[row]
    return counts
