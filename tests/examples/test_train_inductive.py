"""The inductive example ranks entities that it has never seen."""

import re
import sys

import torch
import train_inductive
from kge.generated import families

import raykg


def test_it_learns_rules_that_carry_over(monkeypatch, capsys):
    assert not {row[0] for row in families(0)} & {row[0] for row in families(1)}
    monkeypatch.setattr(sys, "argv", ["", "--epochs=1", "--layers=3"])
    train_inductive.main()
    assert float(re.search(r"together (\S+)", capsys.readouterr().out)[1]) > 0.6  # chance is 0.03


def test_renumbering_the_entities_only_moves_their_scores():
    graph = raykg.KGDataset.read(families(0, n_family=3))
    edge_index, edge_type = graph.edges("train")
    torch.manual_seed(0)
    model = train_inductive.PathModel(2 * graph.n_relation_type, 8, 2, 0.0)
    entity, relation, new_ids = torch.tensor([0, 5]), torch.tensor([1, 6]), torch.randperm(graph.n_entity)
    scores = model(entity, relation, edge_index, edge_type, graph.n_entity)
    moved = model(new_ids[entity], relation, new_ids[edge_index], edge_type, graph.n_entity)
    torch.testing.assert_close(moved[:, new_ids], scores)
