"""The best new answers to a user's queries, which are asked and answered in labels."""

from __future__ import annotations

import contextlib
import heapq
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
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
    checked_names,
    look_up,
)
from raykg.evaluation.known import RankingQueries, find_known_answers, triples_near, types_in_train
from raykg.evaluation.rivals import CandidateList, ListedRivals, RivalChunk, batches_by
from raykg.evaluation.scoring import Score, Scorer, has_nan, on_device
from raykg.graph.whole import WholeGraph
from raykg.ids.labels import MISSING, Labels
from raykg.ids.times import TIME, as_ticks
from raykg.kernels.kernel import Array, kernel
from raykg.loading.devices import checked_device
from raykg.ranks import Ranks
from raykg.store.store import open_graph

# Beyond these, a model's copy of the candidates' rows costs more than the calls that it saves.
_LARGEST_CHUNK, _LARGEST_CHUNK_ON_CPU = 1 << 15, 1 << 14
_SCORES_AT_A_GLANCE = 128


def predict(
    score: Score,
    graph: Any,
    *,
    head: Any = None,
    relation: Any,
    tail: Any = None,
    k: int = 10,
    overall: bool = False,
    extra: Mapping[str, Any] | None = None,
    candidates: Any = "all",
    own_entities: ArrayLike | Tensor | None = None,
    filter: str | Iterable[str] | None = "all",
    match: Iterable[str] | None = None,
    inverse: bool | None = None,
    pairwise: bool = False,
    fields: Iterable[str] | None = None,
    batch_size: int = BATCH_SIZE,
    chunk_size: int | None = None,
    world_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | int | None = None,
    progress: bool | None = None,
) -> pa.Table:
    """Gives the best `k` answers to each query that are not known already.

    The first call indexes the known triples, and later ones use that index for as long as the graph lives.

    Args:
        score: As for `evaluate`.
        graph: A `KGDataset`, a `Store`, or the path of either.
        head: To predict tails: a label, or a list with one for each query. Ids, if the graph has no labels.
        relation: Likewise. A single value goes with every query.
        tail: To predict heads, in place of `head`.
        k: The most answers to a query. There are fewer if fewer candidates remain.
        overall: Give the best `k` of all the queries together.
        extra: The queries' values in extra columns, such as `{"time": "2014-12-01"}`: one value or a list, as the
            input had them, or None for a missing one. A graph's time takes any tick or date. `score` gets only
            these columns.
        candidates: "all" entities; "type", those of the types that the relation has at that end in train; a type's
            name; a list of ids or labels; or a dict with any of these for "head" and for "tail".
        own_entities: As for `evaluate`. All ranks then call this with the same queries, and all get the whole table.
            Without it, no other rank is involved.
        filter: The triples to leave out: a split's name, a list of names, "all", or None.
        match: Columns of `extra` in which a known triple must equal the query to be left out. By default ["time"]
            on a graph with a time, and otherwise none.
        chunk_size: The most candidates in a call. By default 4,096, or more for a batch that is not full: up to
            16,384 on the CPU, and 32,768 on another `device`.
        inverse: As for `evaluate`.
        pairwise: As for `evaluate`.
        fields: As for `evaluate`.
        batch_size: As for `evaluate`.
        world_size: As for `evaluate`.
        group: As for `evaluate`.
        device: As for `evaluate`.
        progress: As for `evaluate`.

    Returns:
        An Arrow table with `head`, `relation`, `tail`, `score`, `rank` (from 1), and the columns of `extra`, of which
        one called `score` or `rank` gets the prefix `query_`. It has each query's answers in turn, best first. Equal
        scores are in order of id. With `overall`, it is all best first, and equal scores are in order of query.

    Raises:
        ValueError: A label is unknown, and the message suggests near ones; or `score` returned NaN or the wrong shape.
    """
    ranks = Ranks(group, 1 if own_entities is None else world_size, checked_device(device))
    with ranks.failing_together():
        graph, k, overall = open_graph(graph), checks.integer("k", k, 1), checks.flag("overall", overall)
        options = EvaluationOptions.checked(
            graph, {**locals(), "chunk_size": CHUNK_SIZE if chunk_size is None else chunk_size}
        )
        queries = _asked_queries(graph, head, relation, tail, extra)
        for name in options.match:
            if name not in queries.extra:
                raise ValueError(
                    f"known triples must match the queries in {name!r}, so those need a value for it: "
                    f"extra={{{name!r}: ...}}; or give match=() to leave out every known triple"
                )
        kind, ids = candidates_for(graph, candidates, queries.side)
        if kind == "given":
            raise ValueError("candidates='given' are those of a split's triples, so predict has none; list them")
        listed = CandidateList(graph.n_entity, ids, own_entities, graph.entity_types if kind == "type" else None)
        groups, types = _types_to_search(graph, queries) if kind == "type" else (np.zeros(len(queries), int), [(0,)])
        triples = (chunk for split in options.filter for chunk in triples_near(graph, split, queries, options.match))
        rivals = ListedRivals(listed, find_known_answers(queries, triples, options.match, listed.places_of), None)
    asked = b"".join(values.tobytes() for values in (queries.entity, queries.relation, *queries.extra.values()))
    common = {"k": k, "overall": overall, "candidates": kind == "type", **options.common, "chunk_size": chunk_size}
    ranks.agree({"queries": (queries.side, zlib.crc32(asked)), **common})
    longest = listed.longest_by_type(ranks)

    scorer, best = Scorer(score, graph, options, ranks, listed.is_divided), BestAnswers(len(queries), k, overall)
    largest = _LARGEST_CHUNK_ON_CPU if options.device is None else _LARGEST_CHUNK
    with scorer.running("predict", len(queries), queries.side == "head"):
        for rows in batches_by([groups], options.batch_size):
            size = chunk_size or min(CHUNK_SIZE * options.batch_size // len(rows), largest)
            had_nan = np.zeros(len(rows), np.bool_)
            for chunk in (each for one in types[groups[rows[0]]] for each in rivals.chunks(rows, one, longest, size)):
                if not len(chunk.entities):  # This rank must call `score` all the same, so it asks about entity 0.
                    chunk = RivalChunk(np.zeros(1, np.int64), np.arange(len(rows)))
                scores = scorer.pairwise(queries, rows, chunk) if pairwise else scorer(queries, rows, chunk.entities)
                had_nan[best.offer(rows, chunk, scores)] = True
            scorer.finish_batch(queries, rows, had_nan)
            best.finish_batch()
    return _table(graph, queries, *best.of(ranks.gather(best.finished) if ranks.size > 1 else [best.finished]))


def _types_to_search(graph: WholeGraph, queries: RankingQueries) -> tuple[Array, list[tuple[int, ...]]]:
    """Groups the queries by the types that their relation has in train: each one's group, and each group's types."""
    pairs, (relations, places) = types_in_train(graph, queries.side), np.unique(queries.relation, return_inverse=True)
    numbers: dict[tuple[int, ...], int] = {}
    groups = np.empty(len(relations), np.int64)
    for place, relation in enumerate(relations.tolist()):
        types = pairs[slice(*pairs.searchsorted([relation << 32, (relation + 1) << 32]))] & 0xFFFFFFFF
        if not len(types):
            label = relation if graph.relation_dict is None else graph.relation_dict[relation]
            raise ValueError(
                f"candidates='type' takes a relation's types from train, which has no triple of {label!r}; "
                "give a type's name"
            )
        groups[place] = numbers.setdefault(tuple(types.tolist()), len(numbers))
    return groups[places], list(numbers)


def _table(graph: WholeGraph, queries: RankingQueries, facts: Facts, ranks: Array) -> pa.Table:
    def labelled(ids: Array, labels: Labels | None) -> pa.Array:
        return pa.array(ids) if labels is None else labels.to_arrow().take(pa.array(ids, mask=ids == MISSING))

    given = queries.entity[facts.query].astype(np.int64)
    head, tail = (given, facts.entity) if queries.side == "tail" else (facts.entity, given)
    columns = {
        "head": labelled(head, graph.entity_dict),
        "relation": labelled(queries.relation[facts.query].astype(np.int64), graph.relation_dict),
        "tail": labelled(tail, graph.entity_dict),
        "score": facts.score,
        "rank": ranks,
    }
    for name, values in queries.extra.items():
        title = f"query_{name}" if name in columns else name
        if name == TIME and graph.time_unit:
            columns[title] = pa.array(values[facts.query].astype(f"datetime64[{graph.time_unit}]"))
        else:
            columns[title] = labelled(values[facts.query], graph.extra_dict.get(name))
    return pa.table(columns)


def _asked_queries(
    graph: WholeGraph, head: Any, relation: Any, tail: Any, extra: Mapping[str, Any] | None
) -> RankingQueries:
    """The arguments are `predict`'s. Each is one value for all the queries, or a list with a value for each."""
    if (head is None) == (tail is None):
        raise ValueError("give either head, to predict tails, or tail, to predict heads")
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict such as {{'time': value}}, not {type(extra).__name__}")
    side, given, entity = ("tail", "head", head) if tail is None else ("head", "tail", tail)
    columns = {
        given: _ids(given, entity, graph.entity_dict, graph.n_entity),
        "relation": _ids("relation", relation, graph.relation_dict, graph.n_relation_type),
    }
    extra = extra or {}
    for name in checked_names("extra", extra, graph.extra_dtypes, "extra columns"):
        title, dtype = f"extra[{name!r}]", graph.extra_dtypes[name]
        if name == TIME and graph.has_time:
            columns[name] = as_ticks(title, as_list(title, extra[name]), graph.time_unit, dtype)
        else:
            columns[name] = _column(title, extra[name], graph.extra_dict.get(name), dtype)

    lengths = {name: len(values) for name, values in columns.items() if len(values) != 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"lists must have one value for each query, but their lengths are {lengths}")
    columns = dict(zip(columns, np.broadcast_arrays(*columns.values())))
    return RankingQueries(side, columns.pop(given), columns.pop("relation"), columns)


def _ids(name: str, given: Any, labels: Labels | None, count: int) -> Array:
    values = as_list(name, given)
    if labels is None:
        if any(isinstance(value, str) for value in values):
            raise TypeError(f"this graph has no labels, so {name} must be an id or a list of ids")
        return checks.ids(name, values, ("query",), count)
    for value in values:
        if not isinstance(value, str):  # A label may consist of digits, so a number could mean two things.
            dictionary = "relation_dict" if name == "relation" else "entity_dict"
            raise TypeError(
                f"{name} must be a label or a list of labels, as str, not {value!r}; "
                f"graph.{dictionary}[ids] gives the labels of ids"
            )
    if len(values) == 1:
        with contextlib.suppress(ValueError):  # Finding one label is several times faster than hashing them all.
            return np.array([labels.index(values[0])], np.int32)
    return look_up(name, values, labels)


def _column(name: str, given: Any, labels: Labels | None, dtype: np.dtype[Any]) -> Array:
    values = as_list(name, given)
    if labels is not None:
        ids, is_present = np.full(len(values), MISSING, np.int32), np.array([each is not None for each in values], bool)
        ids[is_present] = look_up(name, [each for each in values if each is not None], labels)
        return ids
    numbers = np.array([np.nan if each is None and dtype.kind == "f" else each for each in values])
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise TypeError(f"{name} must be a number or a list of numbers, not {given!r}")
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(dtype)
    if dtype.kind != "f" and (converted != numbers).any():
        raise ValueError(f"{name} has the value {numbers[converted != numbers][0]}, which {dtype} cannot hold")
    return converted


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

    def offer(self, rows: Array, chunk: RivalChunk, scores: Tensor) -> Array:
        """Takes the scores [row, column] of a chunk. Returns the place of the first row with NaN, if any."""
        scores, width = scores.contiguous(), scores.shape[1]
        # Each row of the matrix that is searched has the scores that compete with each other.
        rivals, floors = (scores.view(1, -1), self._floors) if self._overall else (scores, self._floors[rows])
        search = best_on_cpu if scores.is_cpu else best_in_torch
        cells, values = search(rivals, floors, chunk.excluded, min(self._k, rivals.shape[1]))
        if not len(cells) or np.isnan(values[0]):
            return np.asarray(cells // width)
        row, column = np.divmod(cells, width)
        self._found.append(Facts(rows[row], chunk.entities[column], values))
        self._n_found += len(cells)
        enough = 2 * self._k * len(floors)
        if self._n_found >= enough or (self._n_found >= enough // 2 and len(self._found) == 1):
            self._prune()
        return cells[:0]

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


def best_in_torch(scores: Tensor, floors: Array, excluded: Array, k: int) -> tuple[Array, Array]:
    """Some cells of the flattened `scores`, [row, column] on any device, and their values; or the first NaN's alone.

    Among them are each row's best `k` that reach its floor and are not `excluded`. Of equal ones, the first are best.
    """
    if has_nan(scores).any():
        return scores.view(-1).isnan().nonzero()[0].cpu().numpy(), np.array([np.nan])
    is_kept = scores >= on_device(floors, scores.device).to(scores.dtype)[:, None]
    is_kept.view(-1).index_fill_(0, on_device(excluded, scores.device), False)
    if is_kept.count_nonzero() > 2 * k * len(scores):
        last = scores.masked_fill(~is_kept, -torch.inf).topk(k, sorted=False).values.amin(1, keepdim=True)
        is_tied = is_kept & (scores == last)
        is_kept &= (scores > last) | (is_tied & (is_tied.cumsum(1) <= k))
    cells = is_kept.view(-1).nonzero()[:, 0]
    return cells.cpu().numpy(), scores.take(cells).cpu().numpy()


def best_on_cpu(scores: Tensor, floors: Array, excluded: Array, k: int) -> tuple[Array, Array]:
    """As `best_in_torch`, in one pass. `excluded` must ascend."""
    values = scores.numpy()
    cells = _best_cells(values, floors.astype(values.dtype), excluded, k)
    return cells, values.take(cells)


@kernel
def _best_cells(scores: Array, floors: Array, excluded: Array, k: int) -> Array:
    cells, n_cells, n_passed, width = np.empty(len(scores) * k, np.int64), 0, 0, scores.shape[1]
    best = [(floors[0], 0)]  # a heap of scores and their negated cells, with the worst on top
    for row in range(len(scores)):
        best.clear()
        floor = floors[row]
        for start in range(0, width, _SCORES_AT_A_GLANCE):
            size, n_below = min(_SCORES_AT_A_GLANCE, width - start), np.int32(0)
            for i in range(size):
                n_below = np.int32(n_below + np.int32(scores[row, np.uint64(start + i)] < floor))
            for column in range(start, start + size if n_below < size else 0):
                score, cell = scores[row, np.uint64(column)], row * width + column
                if score < floor:
                    continue
                if score != score:
                    cells[0] = cell
                    return cells[:1]
                while n_passed < len(excluded) and excluded[n_passed] < cell:
                    n_passed += 1
                if n_passed < len(excluded) and excluded[n_passed] == cell:
                    continue
                if len(best) < k:
                    heapq.heappush(best, (score, -cell))
                elif score > best[0][0]:
                    heapq.heapreplace(best, (score, -cell))
                floor = best[0][0] if len(best) == k else floor
        for _, negated in best:
            cells[n_cells], n_cells = -negated, n_cells + 1
    return cells[:n_cells]
