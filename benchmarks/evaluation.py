"""What `evaluate` adds to the model's own time and memory, beside PyKEEN's evaluator."""

from __future__ import annotations

import logging
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import DistMult
from pykeen.triples import KGInfo
from torch import Tensor

import raykg
from benchmarks.harness.graphs import WIKIKG2, WN18RR, skewed_graph
from benchmarks.harness.machine import peak_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure
from benchmarks.harness.timing import seconds_for
from raykg.evaluation.arguments import BATCH_SIZE, CHUNK_SIZE

DIM, N_TEST, TARGET = 200, 3134, 1.5
N_HUB_ANSWERS, N_HUB_QUERIES = 100_000, 256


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
    return [_time(scale), _memory(scale)]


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
