"""What `evaluate` adds to the model's own time and memory, beside PyKEEN's evaluator, and the other ways to ask."""

from __future__ import annotations

import copy
import logging
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import DistMult
from pykeen.triples import KGInfo
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor

import raykg
from benchmarks.harness.graphs import WIKIKG2, WN18RR, skewed_graph
from benchmarks.harness.machine import peak_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure
from benchmarks.harness.timing import seconds_for, typical
from raykg.evaluation.arguments import BATCH_SIZE, CHUNK_SIZE

DIM, N_TEST, TARGET = 200, 3134, 1.5
N_HUB_ANSWERS, N_HUB_QUERIES = 100_000, 256
N_ASKED, N_CLASSIFIED, N_SAMPLED, SMALL_DIM = 1000, 200_000, 50, 64


class FastDistMult(DistMult):
    """Scores with a matrix product, for both evaluators. PyKEEN's own DistMult broadcasts, which is slower."""

    def score(self, entity: Tensor, relation: Tensor, candidates: Tensor | None = None) -> Tensor:
        (entities,), (relations,) = self.entity_representations.parameters(), self.relation_representations.parameters()
        rows = entities if candidates is None else entities.index_select(0, candidates)
        return (entities[entity] * relations[relation]) @ rows.T

    def score_t(self, hr_batch: Tensor, **_: object) -> Tensor:
        return self.score(hr_batch[:, 0], hr_batch[:, 1])

    def score_h(self, rt_batch: Tensor, **_: object) -> Tensor:
        return self.score(rt_batch[:, 1], rt_batch[:, 0])


def run(scale: Scale) -> list[Table]:
    logging.getLogger("torch_max_mem").setLevel(logging.ERROR)  # PyKEEN's warns of each evaluation on a CPU
    return [_time(scale), _memory(scale), _other_questions(scale)]


def _time(scale: Scale) -> Table:
    size, n_test = WN18RR.at(scale), scale.of(N_TEST)
    triples = skewed_graph(size._replace(n_triple=size.n_triple + n_test)).triples["train"]
    graph = raykg.KGDataset(size.n_entity, size.n_relation, {"train": triples[n_test:], "test": triples[:n_test]})
    train, test = (torch.tensor(graph.triples[split]).long() for split in ("train", "test"))
    sizes = KGInfo(size.n_entity, size.n_relation, create_inverse_triples=False)
    model = FastDistMult(triples_factory=sizes, embedding_dim=DIM, random_seed=0, regularizer=None).eval()

    @torch.no_grad()
    def bare(chunks: tuple[Tensor | None, ...]) -> None:
        for batch in test.split(BATCH_SIZE):
            for entity in (batch[:, 0], batch[:, 2]):
                for chunk in chunks:
                    model.score(entity, batch[:, 1], chunk)

    def ours() -> float:
        result = raykg.evaluate(lambda q, c: model.score(q.entity, q.relation, c), graph, inverse=False, progress=False)
        return result.mean_rank

    def theirs(batch_size: int) -> float:
        options = {"batch_size": batch_size, "use_tqdm": False, "additional_filter_triples": [train]}
        return RankBasedEvaluator().evaluate(model, test, **options).get_metric("mr")

    np.testing.assert_allclose(ours(), theirs(BATCH_SIZE), rtol=1e-4)  # which also warms both up
    ways = {
        "bare": [lambda: bare(torch.arange(size.n_entity).split(CHUNK_SIZE)), lambda: bare((None,))],
        "ours": [ours],
        "theirs": [lambda: theirs(64), lambda: theirs(BATCH_SIZE)],
    }
    rounds = [{name: min(map(seconds_for, ways[name])) for name in ways} for _ in range(scale.repeats)]
    bare_s, ours_s, theirs_s = (statistics.median(times[name] for times in rounds) for name in ways)
    rows = [
        {
            "Work": work,
            "Seconds": figure(seconds),
            "Times the bare calls": figure(seconds / bare_s),
            "Times raykg": figure(seconds / ours_s),
            "Target": at_most(TARGET, ours_s / bare_s) if work == "raykg.evaluate" else "",
        }
        for work, seconds in {"bare score calls": bare_s, "raykg.evaluate": ours_s, "PyKEEN": theirs_s}.items()
    ]
    return Table(f"Ranking both sides of {n_test:,} triples among {size.n_entity:,} entities, by DistMult", rows)


def _memory(scale: Scale) -> Table:
    most, n_answers, rows = scale.of(WIKIKG2.n_entity), scale.of(N_HUB_ANSWERS), []
    for n_entity, batch_size, chunk_size in [
        (most // 10, BATCH_SIZE, CHUNK_SIZE),
        (most, BATCH_SIZE, CHUNK_SIZE),
        (most, BATCH_SIZE // 4, CHUNK_SIZE),
        (most, BATCH_SIZE, 16 * CHUNK_SIZE),
    ]:
        # A fresh process, since this one would reuse memory that it has freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            added = process.submit(_added_bytes, n_entity, n_answers, batch_size, chunk_size).result()
        rows.append(
            {
                "Entities": f"{n_entity:,}",
                "batch_size": f"{batch_size:,}",
                "chunk_size": f"{chunk_size:,}",
                "One call's scores, MB": figure(4 * batch_size * chunk_size / 1e6),
                "Peak added, MB": figure(added / 1e6),
            }
        )
    return Table(f"Memory of evaluate, when all {N_HUB_QUERIES} queries have {n_answers:,} known answers", rows)


def _added_bytes(n_entity: int, n_answers: int, batch_size: int, chunk_size: int) -> int:
    triples = np.zeros((n_answers, 3), np.int32)
    triples[:, 2] = np.linspace(0, n_entity - 1, n_answers)
    graph = raykg.KGDataset(n_entity, 1, {"train": triples[N_HUB_QUERIES:], "test": triples[:N_HUB_QUERIES]})
    table = torch.randn(n_entity, 4)

    def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
        return table[queries.entity] @ table[candidates].T

    raykg.evaluate(score, graph, sides=["tail"], filter=None, candidates=[0], progress=False)  # loads the code
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = peak_bytes()
    raykg.evaluate(score, graph, sides=["tail"], batch_size=batch_size, chunk_size=chunk_size, progress=False)
    return peak_bytes() - before


def _other_questions(scale: Scale) -> Table:
    questions, rows = _Questions(scale), []
    n_asked, n_classified = len(questions.asked), 2 * len(questions.graph.triples["test"])
    for work, ours, obvious in [
        (f"predict, {n_asked:,} queries in one call", questions.predict, questions.predict_by_hand),
        (f"classify, {n_classified:,} triples", questions.classify, questions.classify_by_hand),
        (f"pairwise, {n_asked:,} queries of {N_SAMPLED} candidates", questions.pairwise, questions.pairwise_by_hand),
    ]:
        np.testing.assert_allclose(ours(), obvious(), rtol=1e-3)
        ours_s, obvious_s = (_seconds(way, scale) for way in (ours, obvious))
        ratio = ours_s / obvious_s
        cells = {"raykg, seconds": figure(ours_s), "By hand, seconds": figure(obvious_s), "Ratio": figure(ratio)}
        rows.append({"Work": work, **cells, "Target": at_most(1.25, ratio)})
    return Table(f"Other questions to a DistMult on {questions.graph.n_entity:,} entities, and the same by hand", rows)


def _seconds(way: Callable[[], object], scale: Scale) -> float:
    return typical(lambda: seconds_for(way), scale)


class _Questions:
    """Each method answers one question, with raykg or by hand, and returns figures by which to compare the answers."""

    def __init__(self, scale: Scale) -> None:
        size, n = WN18RR.at(scale), scale.of(N_CLASSIFIED) // 2
        triples = skewed_graph(size._replace(n_triple=size.n_triple + 2 * n)).triples["train"]
        true = dict(zip(["valid", "test", "train"], np.split(triples, [n, 2 * n])))
        rng = np.random.default_rng(0)
        false = {
            name: np.column_stack([true[name][:, :2], rng.permutation(true[name][:, 2])]) for name in ("valid", "test")
        }
        self.graph = raykg.KGDataset(size.n_entity, size.n_relation, true, false_triples=false)
        self.asked = true["test"][: scale.of(N_ASKED)].astype(np.int64)
        self._sampled = np.sort(rng.choice(size.n_entity, N_SAMPLED, replace=False))
        self._entities, self._relations = (
            torch.from_numpy(rng.standard_normal((count, SMALL_DIM), np.float32))
            for count in (size.n_entity, size.n_relation)
        )

    def predict(self) -> Any:
        def score(queries: raykg.SampleList, candidates: Tensor) -> Tensor:
            return self._query(queries.entity, queries.relation) @ self._entities.index_select(0, candidates).T

        graph = copy.copy(self.graph)  # which has no index yet, so both ways pay for theirs
        table = raykg.predict(score, graph, head=self.asked[:, 0], relation=self.asked[:, 1], progress=False)
        return table["score"].to_numpy()

    def predict_by_hand(self) -> Any:
        known, best = self._sorted_keys(), []
        for rows in np.array_split(self.asked, -(-len(self.asked) // BATCH_SIZE)):
            scores, lowest = self._query(rows[:, 0], rows[:, 1]) @ self._entities.T, self._keys(rows) - rows[:, 2]
            first, end = known.searchsorted(lowest), known.searchsorted(lowest + len(self._entities))
            tails = np.concatenate([known[a:b] for a, b in zip(first, end)]) % len(self._entities)
            scores[np.repeat(np.arange(len(rows)), end - first), tails] = -torch.inf
            best.append(scores.topk(10).values)
        return torch.cat(best).flatten().numpy()

    def classify(self) -> Any:
        result = raykg.classify(self._score_batch, self.graph, progress=False)
        return result.accuracy, result.auroc, result.average_precision

    def classify_by_hand(self) -> Any:
        def scored(split: str) -> pd.DataFrame:
            true = self.graph.triples[split]
            rows = np.concatenate([true, self.graph.false_triples[split]])
            return pd.DataFrame(
                {"relation": rows[:, 1], "score": self._score_all(rows), "true": np.arange(len(rows)) < len(true)}
            )

        valid, test = scored("valid").sort_values("score", ascending=False), scored("test")
        gains = (2 * valid["true"] - 1).groupby(valid["relation"]).cumsum()
        thresholds = valid.loc[gains[::-1].groupby(valid["relation"]).idxmax()].set_index("relation")["score"]
        accuracy = ((test["score"] >= test["relation"].map(thresholds)) == test["true"]).mean()
        return (
            accuracy,
            roc_auc_score(test["true"], test["score"]),
            average_precision_score(test["true"], test["score"]),
        )

    def pairwise(self) -> Any:
        chosen: Any = {"rows": np.arange(len(self.asked)), "candidates": self._sampled, "sides": ["tail"]}
        return raykg.evaluate(self._score_batch, self.graph, pairwise=True, progress=False, **chosen).mean_rank

    def pairwise_by_hand(self) -> Any:
        known, rows = self._sorted_keys(), np.repeat(self.asked[:, None], 1 + N_SAMPLED, axis=1)
        rows[:, 1:, 2] = self._sampled
        keys, scores = self._keys(rows[:, 1:]), self._score_all(rows.reshape(-1, 3)).reshape(len(rows), -1)
        is_rival = known.take(known.searchsorted(keys), mode="clip") != keys
        return 1 + ((scores[:, 1:] > scores[:, :1]) & is_rival).sum(1).mean()

    def _query(self, head: Any, relation: Any) -> Tensor:
        return self._entities[head] * self._relations[relation]

    def _score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        return (self._query(head, relation) * self._entities[tail]).sum(1)

    def _score_batch(self, triples: raykg.SampleList) -> Tensor:
        return self._score(triples.head, triples.relation, triples.tail)

    def _score_all(self, triples: NDArray[Any]) -> NDArray[Any]:
        return torch.cat([self._score(*rows.T) for rows in torch.from_numpy(triples).long().split(BATCH_SIZE)]).numpy()

    def _keys(self, triples: NDArray[Any]) -> NDArray[Any]:
        queries = triples[..., 0].astype(np.int64) * len(self._relations) + triples[..., 1]
        return np.asarray(queries * len(self._entities) + triples[..., 2])

    def _sorted_keys(self) -> NDArray[Any]:
        return np.sort(self._keys(np.concatenate(list(self.graph.triples.values()))))
