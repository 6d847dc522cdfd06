"""Ranking a split's true answers among their rivals."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from raykg import checks
from raykg.evaluation.result import EvaluationResult
from raykg.evaluation.rivals import (
    CandidateList,
    Chunk,
    GivenRivals,
    ListedRivals,
    check_suits_both_sides,
    find_known_answers,
)
from raykg.evaluation.scoring import (
    BATCH_SIZE,
    CHUNK_SIZE,
    EvaluationOptions,
    RankingQueries,
    Score,
    Scorer,
    checked_names,
    has_nan,
    on_device,
)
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
    candidates: str | ArrayLike | Tensor = "all",
    ties: str = "realistic",
    own_entities: ArrayLike | Tensor | None = None,
    filter: str | Iterable[str] | None = "all",
    match: Iterable[str] = (),
    inverse: bool | None = None,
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
        candidates: "all" entities; "type", those of the true answer's type; an array of ids, of which a repeated one
            counts once; or "given", the split's `neg_heads` and `neg_tails`. As in OGB, all given ones are rivals,
            even the true answer, and `filter` does not apply. An array that suits only one of two sides is refused.
        ties: With g rivals scored higher and e the same, the rank is 1 + g if "optimistic", 1 + g + e if
            "pessimistic", and their mean if "realistic".
        own_entities: The ids of this rank's part of a `ShardedEmbedding`. Each rank then scores every query against
            its own. All call `score` equally often, so it may use `lookup`.
        filter: The known triples: a split's name, a list of names, or by default "all". A
            query's known answers are no rivals. None gives raw ranks. The true answer is never its own rival.
        match: Extra columns in which a known triple must equal the query too, such as ["time"].
        inverse: True asks for the head of (?, r, t) as the tail of (t, r + `n_relation_type`, ?), and still
            reports it as a head. False asks for it as it is. If neither is given, `score` must read `queries.side`,
            or heads are refused.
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
        candidates: str | ArrayLike | Tensor = "all",
        ties: str = "realistic",
        own_entities: ArrayLike | Tensor | None = None,
        filter: str | Iterable[str] | None = "all",
        match: Iterable[str] = (),
        inverse: bool | None = None,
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
        self._options = settings = EvaluationOptions.checked(graph, locals())
        sides = checked_names("sides", sides, _SIDES, "sides")
        if not sides:
            raise ValueError("sides must name 'tail', 'head' or both")
        if not graph.splits[split]:
            raise ValueError(f"the split {split!r} has no triples to rank")
        kind = checks.choice("candidates", candidates, ("all", "type", "given")) if isinstance(candidates, str) else ""
        types = graph.entity_types if kind == "type" else None
        if kind == "type" and types is None:
            raise ValueError("candidates='type' needs a graph with entity types; read it with entity_types")
        self._candidates = listed = CandidateList(graph.n_entity, None if kind else candidates, own_entities, types)

        triples = graph.read_triples(split)
        if not kind and len(sides) > 1:
            check_suits_both_sides(graph, triples, candidates)
        extra = {name: graph.read_column(split, name) for name in graph.extra_dtypes}
        self._queries, self._answers = zip(*(RankingQueries.of_triples(side, triples, extra) for side in sides))
        self._rivals: list[ListedRivals | GivenRivals]
        if kind == "given":
            given = zip(map(self._given, sides), self._answers)
            self._rivals = [GivenRivals(ids, listed, answers, settings.chunk_size) for ids, answers in given]
        else:
            known = find_known_answers(graph, self._queries, settings.filter, settings.match, listed)
            self._rivals = [ListedRivals(listed, *each, settings.chunk_size) for each in zip(known, self._answers)]
        self._common: dict[str, Any] = {
            "graph or split": zlib.crc32(triples.data),
            "sides": sides,
            "candidates": kind,
            "ties": ties,
        }

    def __call__(self, score: Score) -> EvaluationResult:
        """Ranks the split with `score`, as `evaluate` does."""
        options, relations, is_divided = self._options, self._queries[0].relation, self._candidates.is_divided
        ranks = Ranks(options.group, options.world_size, options.device)
        ranks.agree({**self._common, **options.common})
        longest = self._candidates.longest_by_type(ranks)
        batches = [(i, rows) for i, rivals in enumerate(self._rivals) for rows in rivals.batches(options.batch_size)]
        if not is_divided:
            batches = batches[ranks.rank :: ranks.size]

        counts = np.zeros((len(self._queries), 2, len(relations)), np.int64)  # [side, higher or equal, triple]
        scorer = Scorer(score, self._graph, options, ranks, is_divided)
        with scorer.running(self._split, sum(len(rows) for _, rows in batches), "head" in self._common["sides"]):
            for i, rows in batches:
                queries, answers, total = self._queries[i], self._answers[i][rows], torch.tensor(0)
                for chunk in self._rivals[i].chunks(rows, longest):
                    # Every call starts with the true answers, since another call could round their scores differently.
                    first = answers if chunk.entities.ndim == 1 else answers[:, None]
                    scores = scorer(queries, rows, np.concatenate([first, chunk.entities], -1))
                    total = total + (count_on_cpu if scores.device.type == "cpu" else count_in_torch)(scores, chunk)
                higher, equal, n_nan = total.cpu().numpy()
                scorer.finish_batch(queries, rows, n_nan > 0)
                counts[i][:, rows] = higher, equal
        by_side = {
            queries.side: 1.0 + higher + _WEIGHT_OF_A_TIE[self._ties] * equal
            for queries, (higher, equal) in zip(self._queries, ranks.sum(counts))
        }
        return EvaluationResult(by_side, relations, self._graph.relation_dict, self._split)

    def __repr__(self) -> str:
        sides = " and ".join(f"{queries.side}s" for queries in self._queries)
        return f"<Evaluator of the {sides} of {len(self._queries[0]):,} triples in {self._split!r}>"

    def _given(self, side: str) -> Array:
        given = self._graph.read_candidates(self._split, side)
        if given is None or not given.size:
            raise ValueError(
                f"candidates='given' needs neg_{side}s for the split {self._split!r}, and the graph has none; "
                f"leave {side!r} out of sides, or choose other candidates"
            )
        return given


def count_in_torch(scores: Tensor, chunk: Chunk) -> Tensor:
    """int64 [3, row]: how many rivals score higher, how many score the same, and above 0 if any score is NaN.

    `scores` is [row, column], on any device: those of the true answers, and then those of `chunk`.
    """
    true, start = _true_scores(scores, chunk)
    true, rivals, excluded = true.unsqueeze(1), scores[:, start:], on_device(chunk.excluded, scores.device)
    marks = ((rivals > true).contiguous(), (rivals == true).contiguous())
    counts = [mark.view(-1).index_fill_(0, excluded, False).view(mark.shape).sum(1) for mark in marks]
    return torch.stack([*counts, (has_nan(true) | has_nan(rivals)).long()])


def count_on_cpu(scores: Tensor, chunk: Chunk) -> Tensor:
    """As `count_in_torch`, in one pass where that takes five."""
    true, start = _true_scores(scores, chunk)
    return torch.from_numpy(_count(scores.contiguous().numpy(), true.numpy().copy(), start, chunk.excluded))


def _true_scores(scores: Tensor, chunk: Chunk) -> tuple[Tensor, int]:
    """Each row's score for its true answer, and the column at which the rivals start."""
    return scores.diagonal() if chunk.entities.ndim == 1 else scores[:, 0], scores.shape[1] - chunk.entities.shape[-1]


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
