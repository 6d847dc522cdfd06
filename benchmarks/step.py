"""A whole training step with the entity table in host memory, beside two ways to do it in torch and the model alone."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

import raykg
from benchmarks.harness.graphs import WIKIKG2, skewed_graph
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, figure, speedup
from benchmarks.harness.timing import Batch, endless, step_rate

BATCH_SIZE, GROUP, N_NEGATIVE, DIM, LR = 1024, 32, 64, 128, 0.1
FIELDS = ("head", "tail", "group_negative")
N_BATCHES_FOR_PEERS = 1500  # so many that their rows are in no cache
RELATIONS = torch.randn(WIKIKG2.n_relation, DIM, generator=torch.Generator().manual_seed(0))


def run(scale: Scale) -> Iterator[Table]:
    graph = skewed_graph(WIKIKG2.at(scale))
    negatives = raykg.negatives.Uniform(N_NEGATIVE, group=GROUP)
    settings = {"batch_size": BATCH_SIZE, "corrupt": "tail", "drop_last": True, "num_actors": 0}
    loader = raykg.TripleLoader(graph, negatives=negatives, **settings)
    made = [_joined(batch) for batch in itertools.islice(loader, N_BATCHES_FOR_PEERS)]
    peers = {
        "`nn.Embedding` with sparse Adagrad": (sparse_adagrad(_first_rows(graph), endless(made)), 2),
        "Row-wise Adagrad, written in torch": (row_adagrad_in_torch(_first_rows(graph), endless(made)), 1.2),
        "The model alone, with no table": (model_alone(endless(made)), 0.45),
    }
    theirs = {name: _milliseconds(steps, scale) for name, (steps, _) in peers.items()}
    ours = _milliseconds(host_embedding(raykg.train.HostEmbedding(graph.n_entity, DIM, lr=LR, std=1), loader), scale)
    rows = [
        {"Peer": name, "Its step": figure(theirs[name]), "raykg": figure(ours), **speedup(theirs[name] / ours, target)}
        for name, (_, target) in peers.items()
    ]
    return iter([Table(f"Milliseconds for a training step, with {graph.n_entity:,} rows of {DIM}", rows)])


def _first_rows(graph: raykg.KGDataset) -> Tensor:
    """In NumPy's memory, which has huge pages, unlike torch's."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal((graph.n_entity, DIM), np.float32))


def _joined(batch: Batch) -> tuple[Tensor, Tensor]:
    return torch.cat([batch[name].flatten() for name in FIELDS]), batch["relation"].clone()


def _milliseconds(steps: Iterator[None], scale: Scale) -> float:
    """At the better of one and two threads."""
    before, rates = torch.get_num_threads(), []
    for n_threads in 1, 2:
        torch.set_num_threads(n_threads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse invariant")
            rates.append(step_rate(steps, scale))
    torch.set_num_threads(before)
    return 1e3 / max(rates)


def _learn(relation: Tensor, head: Tensor, tail: Tensor, negative: Tensor) -> None:
    """The forward and backward passes of DistMult, with the cross-entropy of the tail among its group's negatives."""
    query = head * RELATIONS[relation]
    of_negatives = query.view(-1, GROUP, DIM) @ negative.view(-1, N_NEGATIVE, DIM).mT
    scores = torch.column_stack([(query * tail).sum(1), of_negatives.flatten(0, 1)])
    (-scores.log_softmax(1)[:, 0].sum()).backward()


def _fields(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split([BATCH_SIZE, BATCH_SIZE, len(rows) - 2 * BATCH_SIZE])


def host_embedding(table: raykg.train.HostEmbedding, loader: raykg.Loader) -> Iterator[None]:
    """Unlike the peers, it also makes its batches."""
    while True:
        for batch, rows in table.feed(loader):
            _learn(batch.relation, *(rows[name] for name in FIELDS))
            yield table.step()


def sparse_adagrad(weight: Tensor, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    embedding = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(embedding.parameters(), lr=LR)
    for ids, relation in batches:
        _learn(relation, *_fields(embedding(ids)))
        optimizer.step()
        yield optimizer.zero_grad()


def row_adagrad_in_torch(weight: Tensor, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    sums = torch.zeros(len(weight))
    for ids, relation in batches:
        entities, places = torch.unique(ids, return_inverse=True)
        used = weight.index_select(0, entities).requires_grad_()
        _learn(relation, *_fields(used.index_select(0, places)))
        rates = -LR / (sums.index_add_(0, entities, used.grad.square().mean(1))[entities].sqrt() + 1e-10)
        weight.index_add_(0, entities, used.grad.mul_(rates[:, None]))
        yield


def model_alone(batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    rows = _fields(torch.randn(2 * BATCH_SIZE + BATCH_SIZE // GROUP * N_NEGATIVE, DIM))
    for _, relation in batches:
        yield _learn(relation, *(each.detach().requires_grad_() for each in rows))
