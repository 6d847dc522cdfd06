"""The best new answers to a user's queries, which are asked and answered in labels."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from raykg import checks
from raykg.evaluation.rivals import CandidateList, Chunk, ListedRivals, find_known_answers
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
from raykg.graph.whole import WholeGraph
from raykg.ids.labels import MISSING, Labels
from raykg.kernels.kernel import Array
from raykg.loading.devices import checked_device
from raykg.ranks import Ranks
from raykg.store.store import open_graph


def predict(
    score: Score,
    graph: Any,
    *,
    head: Any = None,
    relation: Any,
    tail: Any = None,
    k: int = 10,
    extra: Mapping[str, Any] | None = None,
    candidates: str | ArrayLike | Tensor = "all",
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
) -> pa.Table:
    """Gives the best `k` answers to each query that are not known already.

    Each call reads through the known triples once, so ask many queries in one.

    Args:
        score: As for `evaluate`.
        graph: A `KGDataset`, a `Store`, or the path of either.
        head: To predict tails: a label, or a list with one for each query. Ids, if the graph has no labels.
        relation: Likewise. A single value goes with every query.
        tail: To predict heads, in place of `head`.
        k: The most answers to a query. There are fewer if fewer candidates remain.
        extra: The queries' values in extra columns, such as `{"time": "2014-12-01"}`: one value or a list, as the
            input had them, or None for a missing one. `score` gets only these columns.
        candidates: "all" entities, or an array of ids.
        own_entities: As for `evaluate`. All ranks then call this with the same queries, and all get the whole table.
            Without it, no other rank is involved.
        filter: The triples to leave out: a split's name, a list of names, "all", or None.
        match: Columns of `extra` in which a known triple must equal the query to be left out.
        chunk_size: The most candidates in a call.
        inverse: As for `evaluate`.
        fields: As for `evaluate`.
        batch_size: As for `evaluate`.
        world_size: As for `evaluate`.
        group: As for `evaluate`.
        device: As for `evaluate`.
        progress: As for `evaluate`.

    Returns:
        An Arrow table with `head`, `relation`, `tail`, `score`, `rank` (from 1), and the columns of `extra`, of which
        one called `score` or `rank` gets the prefix `query_`. It has each query's answers in turn, best first. Equal
        scores are in order of id.

    Raises:
        ValueError: A label is unknown, and the message suggests near ones; or `score` returned NaN or the wrong shape.
    """
    ranks = Ranks(group, 1 if own_entities is None else world_size, checked_device(device))
    with ranks.failing_together():
        graph, k = open_graph(graph), checks.integer("k", k, 1)
        settings = EvaluationOptions.checked(graph, locals())
        queries = _asked_queries(graph, head, relation, tail, extra)
        for name in settings.match:
            if name not in queries.extra:
                raise ValueError(f"match names {name!r}, so the queries need a value for it: extra={{{name!r}: ...}}")
        if isinstance(candidates, str) and candidates != "all":
            raise ValueError(f"candidates must be 'all' or an array of ids, not {candidates!r}")
        listed = CandidateList(graph.n_entity, None if isinstance(candidates, str) else candidates, own_entities)
        (known,) = find_known_answers(graph, [queries], settings.filter, settings.match, listed)
    asked = b"".join(values.tobytes() for values in (queries.entity, queries.relation, *queries.extra.values()))
    ranks.agree({"queries": (queries.side, zlib.crc32(asked)), "k": k, **settings.common})
    rivals, longest = ListedRivals(listed, known, None, settings.chunk_size), listed.longest_by_type(ranks)

    scorer, found = Scorer(score, graph, settings, ranks, listed.is_divided), [_NO_FACTS]
    with scorer.running("predict", len(queries), queries.side == "head"):
        found += [
            _search(scorer, queries, rows, rivals.chunks(rows, longest), k)
            for rows in rivals.batches(settings.batch_size)
        ]
    facts = _Facts(*map(np.concatenate, zip(*found)))
    return _table(graph, queries, _best(ranks.gather(facts), k) if ranks.size > 1 else facts)


class _Facts(NamedTuple):
    """Answers, one a row. `query` is the row of the query that each answers."""

    query: Array
    entity: Array
    score: Array

    def ranks(self) -> Array:
        """From 1 for each query, if the facts are in order."""
        return np.asarray(np.arange(1, len(self.query) + 1) - self.query.searchsorted(self.query))


_NO_FACTS = _Facts(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float64))


def _best(parts: Iterable[_Facts], k: int) -> _Facts:
    """Each query's best k, in order. Of equal scores, the lower id comes first."""
    query, entity, score = map(np.concatenate, zip(*parts))
    order = np.lexsort((entity, -score, query))
    order = order[_Facts(query[order], entity, score).ranks() <= k]
    return _Facts(query[order], entity[order], score[order])


def _search(scorer: Scorer, queries: RankingQueries, rows: Array, chunks: Iterable[Chunk], k: int) -> _Facts:
    """The best k answers to one batch, among this rank's candidates."""
    found, n_found, had_nan = [], 0, np.zeros(len(rows), np.bool_)
    for entities, excluded in chunks:
        if not len(entities):  # This rank must call `score` all the same, so it asks about entity 0.
            entities, excluded = np.zeros(1, np.int64), np.arange(len(rows))
        scores = scorer(queries, rows, entities)
        had_nan |= has_nan(scores).cpu().numpy()
        cells = on_device(excluded, scores.device)
        scores = scores.flatten().index_fill(0, cells, -torch.inf).view(scores.shape)
        # `topk` chooses among equals as it likes, so all that equal its last one are kept for `_best` to choose.
        is_kept = scores >= scores.topk(min(k, len(entities))).values[:, -1:]
        is_kept.view(-1).index_fill_(0, cells, False)
        row, column = is_kept.nonzero().T
        kept = _Facts(rows[row.cpu().numpy()], entities[column.cpu().numpy()], scores[row, column].cpu().numpy())
        found.append(kept)
        n_found += len(kept.query)
        if n_found > 2 * k * len(rows):  # A sort then drops at least half, so all the sorts cost about as much as one.
            found = [_best(found, k)]
            n_found = len(found[0].query)
    scorer.finish_batch(queries, rows, had_nan)
    return _best(found, k)


def _table(graph: WholeGraph, queries: RankingQueries, facts: _Facts) -> pa.Table:
    def labelled(ids: Array, labels: Labels | None) -> pa.Array:
        return pa.array(ids) if labels is None else labels.to_arrow().take(pa.array(ids, mask=ids == MISSING))

    given = queries.entity[facts.query].astype(np.int64)
    head, tail = (given, facts.entity) if queries.side == "tail" else (facts.entity, given)
    columns = {
        "head": labelled(head, graph.entity_dict),
        "relation": labelled(queries.relation[facts.query].astype(np.int64), graph.relation_dict),
        "tail": labelled(tail, graph.entity_dict),
        "score": facts.score,
        "rank": facts.ranks(),
    }
    for name, values in queries.extra.items():
        title = f"query_{name}" if name in columns else name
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
        columns[name] = _column(f"extra[{name!r}]", extra[name], graph.extra_dict.get(name), graph.extra_dtypes[name])

    lengths = {name: len(values) for name, values in columns.items() if len(values) != 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"lists must have one value for each query, but their lengths are {lengths}")
    columns = dict(zip(columns, np.broadcast_arrays(*columns.values())))
    return RankingQueries(side, columns.pop(given), columns.pop("relation"), columns)


def _ids(name: str, given: Any, labels: Labels | None, count: int) -> Array:
    values = _as_list(name, given)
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
    return _look_up(name, values, labels)


def _column(name: str, given: Any, labels: Labels | None, dtype: np.dtype[Any]) -> Array:
    values = _as_list(name, given)
    if labels is not None:
        ids, is_present = np.full(len(values), MISSING, np.int32), np.array([each is not None for each in values], bool)
        ids[is_present] = _look_up(name, [each for each in values if each is not None], labels)
        return ids
    numbers = np.array([np.nan if each is None and dtype.kind == "f" else each for each in values])
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise TypeError(f"{name} must be a number or a list of numbers, not {given!r}")
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(dtype)
    if dtype.kind != "f" and (converted != numbers).any():
        raise ValueError(f"{name} has the value {numbers[converted != numbers][0]}, which {dtype} cannot hold")
    return converted


def _look_up(name: str, values: list[Any], labels: Labels) -> Array:
    try:
        return labels.ids(values) if values else np.empty(0, np.int32)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _as_list(name: str, given: Any) -> list[Any]:
    """One value or several, from Python, NumPy, torch, pandas or Arrow."""
    if isinstance(given, (Set, Mapping)):
        raise TypeError(f"{name} must be one value or a list, which has an order, not a {type(given).__name__}")
    if getattr(getattr(given, "dtype", None), "kind", None) not in ("M", "m"):  # `tolist` can make numbers of times
        for method in ("to_pylist", "as_py", "tolist"):
            given = getattr(given, method)() if hasattr(given, method) else given
    return list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else [given]
