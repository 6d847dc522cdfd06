"""The best new answers to a user's queries."""

from __future__ import annotations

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
from raykg.evaluation.asking import asked_queries
from raykg.evaluation.candidate_list import CandidateList
from raykg.evaluation.known_answers import find_known_answers
from raykg.evaluation.options import BATCH_SIZE, CHUNK_SIZE, Options
from raykg.evaluation.queries import Queries
from raykg.evaluation.rivals import Chunk, ListedRivals
from raykg.evaluation.scorer import Score, Scorer, has_nan, on_device
from raykg.evaluation.workers import Workers
from raykg.graph.labels import MISSING, Labels
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array
from raykg.loading.devices import checked_device
from raykg.store.opening import open_graph


def predict(
    score: Score,
    graph: Any,
    *,
    head: Any = None,
    relation: Any,
    tail: Any = None,
    k: int = 10,
    filter: str | Iterable[str] | None = "all",
    inverse: bool | None = None,
    extra: Mapping[str, Any] | None = None,
    match: Iterable[str] = (),
    candidates: str | ArrayLike | Tensor = "all",
    batch_size: int = BATCH_SIZE,
    chunk_size: int = CHUNK_SIZE,
    own_entities: ArrayLike | Tensor | None = None,
    world_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | int | None = None,
    progress: bool | None = None,
    **loader_options: Any,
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
        filter: The triples to leave out: a split's name, a list of names, "all", or None.
        inverse: As for `evaluate`.
        extra: The queries' values in extra columns, such as `{"time": "2014-12-01"}`: one value or a list, as the
            input had them, or None for a missing one. `score` gets only these columns.
        match: Columns of `extra` in which a known triple must equal the query to be left out.
        candidates: "all" entities, or an array of ids.
        batch_size: The most queries in a call.
        chunk_size: The most candidates in a call.
        own_entities: As for `evaluate`. All ranks then call this with the same queries, and all get the whole table.
            Without it, no other rank is involved.
        world_size: With `own_entities`, as for `evaluate`.
        group: The ranks that divide the entities. By default all.
        device: As for `evaluate`.
        progress: As for `evaluate`.
        **loader_options: As for `evaluate`.

    Returns:
        An Arrow table with `head`, `relation`, `tail`, `score`, `rank` (from 1), and the columns of `extra`, of which
        one called `score` or `rank` gets the prefix `query_`. It has each query's answers in turn, best first. Equal
        scores are in order of id.

    Raises:
        ValueError: A label is unknown, and the message suggests near ones; or `score` returned NaN or the wrong shape.
    """
    workers = Workers(1 if own_entities is None else world_size, group, checked_device(device))
    with workers.failing_together():
        graph, k = open_graph(graph), checks.integer("k", k, 1)
        options = Options(graph, filter, match, inverse, batch_size, chunk_size, device, progress, loader_options)
        queries = asked_queries(graph, head, relation, tail, extra)
        for name in options.match:
            if name not in queries.extra:
                raise ValueError(f"match names {name!r}, so the queries need a value for it: extra={{{name!r}: ...}}")
        if isinstance(candidates, str) and candidates != "all":
            raise ValueError(f"candidates must be 'all' or an array of ids, not {candidates!r}")
        listed = CandidateList(graph.n_entity, None if isinstance(candidates, str) else candidates, own_entities)
        (known,) = find_known_answers(graph, [queries], options.filter, options.match, listed)
    asked = b"".join(values.tobytes() for values in (queries.entity, queries.relation, *queries.extra.values()))
    workers.agree({"queries": (queries.side, zlib.crc32(asked)), "k": k, **options.common})
    rivals, longest = ListedRivals(listed, known, None, options.chunk_size), listed.longest_by_type(workers)

    scorer, found = Scorer(score, graph, options, workers, listed.is_divided), [_NO_FACTS]
    with scorer.running("predict", len(queries), queries.side == "head"):
        found += [
            _search(scorer, queries, rows, rivals.chunks(rows, longest), k) for rows in rivals.batches(batch_size)
        ]
    facts = _Facts(*map(np.concatenate, zip(*found)))
    return _table(graph, queries, _best(workers.gather(facts), k) if workers.size > 1 else facts)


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


def _search(scorer: Scorer, queries: Queries, rows: Array, chunks: Iterable[Chunk], k: int) -> _Facts:
    """The best k answers to one batch, among this worker's candidates."""
    found, n_found, had_nan = [], 0, np.zeros(len(rows), np.bool_)
    for entities, excluded in chunks:
        if not len(entities):  # This worker must call `score` all the same, so it asks about entity 0.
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


def _table(graph: WholeGraph, queries: Queries, facts: _Facts) -> pa.Table:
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
