"""The forecasting example learns that events recur, from the past alone."""

import re
import sys

import torch
import train_forecast
from kge.generated import events

import raykg


def test_it_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--epochs=1", "--dim=16", "--neighbors=20"])
    train_forecast.main()
    assert float(re.search(r"^both +(\S+)", capsys.readouterr().out, re.MULTILINE)[1]) > 0.4  # chance is 0.003


def test_a_query_scores_the_same_alone_and_in_a_batch_and_without_any_past():
    graph = events(n_day=5)
    sampler = raykg.NeighborSampler(graph, "train", neighbors=[4], neighbor_order="latest")
    torch.manual_seed(0)
    model = train_forecast.Forecaster(graph.n_entity, 2 * graph.n_relation_type, 8, 4, 0.0)
    head, relation, _ = torch.tensor(graph.triples["train"][::25]).long().T
    time = torch.tensor(graph.extra["train"]["time"][::25])

    def scores(rows):
        subgraph = sampler(head[rows], time[rows])
        return model(subgraph, subgraph.seed_index, relation[rows])

    torch.testing.assert_close(torch.cat([scores([row]) for row in range(len(head))]), scores(slice(None)))
