"""Evaluation on two and three ranks, which are Ray actors in one process group."""

import contextlib
import datetime

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist

import raykg
from evaluation.plain_ranks import TableModel, assert_plain_ranks, small_graph

GRAPH = small_graph()
MODEL = TableModel(GRAPH)
THREE_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="NCCL needs three GPUs")


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=THREE_GPUS)])
def three_ranks(request, cluster, tmp_path_factory):
    backend, meeting = request.param, (tmp_path_factory.mktemp("ranks") / "store").as_uri()

    @ray.remote(num_cpus=0, num_gpus=int(backend == "nccl"))
    class Rank:
        def __init__(self, rank):
            dist.init_process_group(backend, meeting, datetime.timedelta(seconds=120), world_size=3, rank=rank)
            self.groups = {2: dist.new_group([0, 1]), 3: None}

        def run(self, function, size):
            try:
                return function(dist.get_rank(), self.groups[size])
            except Exception as error:
                return f"{type(error).__name__}: {error}"

    ranks = [Rank.remote(rank) for rank in range(3)]
    yield ranks
    for rank in ranks:
        ray.kill(rank)


@pytest.fixture(params=[2, 3], ids=["two ranks", "three ranks"])
def on_ranks(request, three_ranks):
    """Runs `function(rank, group)` on all ranks at once, and gives what each returned, or its error as text."""
    return lambda function: ray.get([rank.run.remote(function, request.param) for rank in three_ranks[: request.param]])


def owned_by(rank, group, idle_rank=False):
    """Uneven shares, in descending order. With `idle_rank`, rank 0 has none."""
    owners = np.random.default_rng(0).integers(int(idle_rank), dist.get_world_size(group), GRAPH.n_entity)
    return torch.tensor(np.flatnonzero(owners == rank)[::-1].copy())


def meet(group):
    """A collective inside `score`, as `lookup` is."""
    dist.all_reduce(torch.zeros(1, device="cuda" if dist.get_backend() == "nccl" else "cpu"), group=group)


@pytest.mark.parametrize("batch_size", [7, 30], ids=["many batches", "fewer batches than three ranks"])
def test_ranks_share_the_queries(on_ranks, batch_size):
    def run(rank, group):
        sizes = []

        def score(queries, candidates):
            sizes.append(len(queries.entity))
            return MODEL(queries, candidates)

        with torch.inference_mode():
            return raykg.evaluate(score, GRAPH, batch_size=batch_size, group=group), sum(sizes)

    results, n_scored = zip(*on_ranks(run))
    for result in results:
        assert_plain_ranks(result, MODEL, GRAPH)
    assert sum(n_scored) == 60
    assert max(n_scored) <= 30


@pytest.mark.parametrize("idle_rank", [False, True])
@pytest.mark.parametrize("candidates", ["all", "type", "given", [0, 1, 7, 20]], ids=str)
def test_ranks_share_the_entities(on_ranks, candidates, idle_rank):
    def run(rank, group):
        own = owned_by(rank, group, idle_rank)

        def score(queries, entities):
            meet(group)
            answers, rest = (entities[:, :1], entities) if entities.ndim == 2 else (-1, entities[len(queries.entity) :])
            assert (torch.isin(rest, own) | (rest == answers)).all()
            return MODEL(queries, entities)

        return raykg.evaluate(score, GRAPH, candidates=candidates, own_entities=own, chunk_size=3, group=group)

    for result in on_ranks(run):
        assert_plain_ranks(result, MODEL, GRAPH, candidates=candidates)


@pytest.mark.parametrize("idle_rank", [False, True])
@pytest.mark.parametrize("more", [{}, {"overall": True, "candidates": "type"}], ids=["each", "overall by type"])
def test_predictions_from_shared_entities_are_those_of_one_process(on_ranks, idle_rank, more):
    asked = {"head": [0, 3, 22], "relation": 0, "k": 6, "chunk_size": 4, "batch_size": 2, **more}

    def run(rank, group):
        own = owned_by(rank, group, idle_rank)
        return raykg.predict(lambda *call: meet(group) or MODEL(*call), GRAPH, own_entities=own, group=group, **asked)

    for table in on_ranks(run):
        assert table.equals(raykg.predict(MODEL, GRAPH, **asked))


def test_a_prediction_from_a_whole_table_of_its_own_can_stay_on_one_rank(on_ranks):
    asked, alone = {"head": 0, "relation": 2}, {"own_entities": np.arange(GRAPH.n_entity), "world_size": 1}
    tables = on_ranks(lambda rank, group: raykg.predict(MODEL, GRAPH, **asked, **alone) if rank == 1 else None)
    assert tables[1].equals(raykg.predict(MODEL, GRAPH, **asked))


@pytest.mark.parametrize("shares_entities", [False, True])
def test_a_forgotten_inverse_is_refused_on_all_ranks_even_those_without_queries(on_ranks, shares_entities):
    def run(rank, group):
        own = owned_by(rank, group) if shares_entities else None
        return raykg.evaluate(
            lambda q, ids: q.entity[:, None] - ids, GRAPH, sides=["head"], own_entities=own, group=group
        )

    assert all("did not read queries.side" in error for error in on_ranks(run))


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_counts_are_sent_from_a_device_that_the_default_group_has(monkeypatch, backends, device):
    """A plain `init_process_group()` calls its backend "undefined", whichever it has."""
    devices, tensor = [], torch.tensor
    stand_ins = {
        "get_rank": lambda group: 0,
        "get_world_size": lambda group: 2,
        "get_backend": lambda group: "undefined",
        "get_backend_config": lambda group: backends,
        "all_gather_object": lambda values, value, group: None,
        "all_reduce": lambda total, group: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(dist, name, stand_in, raising=False)
    monkeypatch.setattr("raykg.ranks.is_distributed", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "tensor", lambda values, device=None: devices.append(device) or tensor(values))
    raykg.evaluate(MODEL, GRAPH)
    assert devices[-1] == device


def test_one_rank_can_work_alone(on_ranks):
    def run(rank, group):
        if rank == 1:
            return raykg.evaluate(MODEL, GRAPH, world_size=1), raykg.predict(MODEL, GRAPH, head=0, relation=2, k=2)
        return None

    result, table = on_ranks(run)[1]
    assert_plain_ranks(result, MODEL, GRAPH)
    assert len(table) == 2


@pytest.mark.parametrize("shares_entities", [False, True])
@pytest.mark.parametrize(
    ("spoil", "own_error", "others_error"),
    [
        (lambda scores: scores * torch.nan, "ValueError: score returned NaN", "ValueError"),
        (lambda scores: scores[0], "ValueError: score must return the shape", "ValueError"),
        (lambda scores: 1 / 0, "ZeroDivisionError: division by zero", "RuntimeError"),
    ],
    ids=["NaN", "shape", "exception"],
)
def test_an_error_on_one_rank_is_raised_on_all(on_ranks, shares_entities, spoil, own_error, others_error):
    def run(rank, group):
        def score(queries, candidates):
            if shares_entities:
                meet(group)
            scores = MODEL(queries, candidates)
            return spoil(scores) if rank == 1 and queries.side == "head" else scores

        own = owned_by(rank, group) if shares_entities else None
        return raykg.evaluate(score, GRAPH, own_entities=own, batch_size=7, chunk_size=5, group=group)

    for rank, error in enumerate(on_ranks(run)):
        assert error.startswith(own_error if rank == 1 else f"{others_error}: rank 1 failed with {own_error}")
    for result in on_ranks(lambda rank, group: raykg.evaluate(MODEL, GRAPH, group=group)):
        assert_plain_ranks(result, MODEL, GRAPH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"split": "dev" if rank else "test"}, "split must be one of"),
        (lambda rank: {"split": "valid" if rank else "test"}, "ranks 0 and 1 differ in graph or split"),
        (lambda rank: {"batch_size": 1 + rank}, "ranks 0 and 1 differ in batch_size"),
        (lambda rank: {"own_entities": range(23) if rank else None}, "differ in own_entities"),
        (lambda rank: {"own_entities": range(23)}, "exactly one rank"),
        (lambda rank: {"own_entities": [range(12), range(11), []][rank]}, "own 23 in all"),
        (lambda rank: {"world_size": 4}, "world_size is 4"),
    ],
)
def test_arguments_that_do_not_fit_together_are_refused_on_all(on_ranks, options, message):
    for error in on_ranks(lambda rank, group: raykg.evaluate(MODEL, GRAPH, group=group, **options(rank))):
        assert error.startswith("ValueError")
        assert message in error
