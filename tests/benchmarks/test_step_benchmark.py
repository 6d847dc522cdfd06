"""The benchmark of a whole training step."""

import itertools
from collections import deque

import torch

import raykg
from benchmarks import step
from benchmarks.harness.graphs import Size, skewed_graph
from benchmarks.harness.scale import SMALLEST, Scale


def test_it_times_every_peer():
    (table,) = step.run(Scale(SMALLEST))
    assert len(table.rows) == 3
    assert all(float(row["Ratio"]) > 0 for row in table.rows)


def test_raykg_and_the_torch_peer_do_the_same_work():
    graph = skewed_graph(Size(5000, 7, 4000))
    settings = {"batch_size": step.BATCH_SIZE, "corrupt": "tail", "drop_last": True, "num_actors": 0}
    negatives = raykg.negatives.Uniform(step.N_NEGATIVE, group=step.GROUP)
    ours, theirs = (raykg.TripleLoader(graph, negatives=negatives, **settings) for _ in range(2))
    table = raykg.train.HostEmbedding(graph.n_entity, step.DIM, lr=step.LR, std=0.1)
    weight = table.weight.clone()
    deque(itertools.islice(step.host_embedding(table, ours), len(ours)), 0)
    deque(step.row_adagrad_in_torch(weight, map(step._joined, theirs)), 0)
    torch.testing.assert_close(table.weight, weight, atol=1e-4, rtol=0)
