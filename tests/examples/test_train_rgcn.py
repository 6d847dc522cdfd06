"""The R-GCN example, on the generated graph, where guessing has an MRR of about 0.003."""

import re
import sys

import pytest
import torch
import train_rgcn

import raykg


@pytest.mark.parametrize("encoder", [["--neighbors", "3", "2"], ["--no-encoder"]], ids=["R-GCN", "no encoder"])
def test_it_learns(encoder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--epochs=3", "--dim=32", *encoder])
    monkeypatch.setattr(train_rgcn, "N_NEGATIVE", 64)
    train_rgcn.main()
    printed = capsys.readouterr().out
    first, _, last = map(float, re.findall(r"loss (\S+)", printed))
    (mrr,) = map(float, re.findall(r"both +(\S+)", printed))
    assert last < first / 2
    assert mrr > 0.5


def test_evaluation_encodes_an_entity_as_a_batch_with_all_its_neighbours_does():
    """The batch is of another split, so that no training edge is left out of it."""
    graph = raykg.generated_graph()
    torch.manual_seed(0)
    encoder = train_rgcn.Encoder(graph.n_entity, graph.n_relation_type, dim=8, n_layer=2).eval()
    torch.nn.init.normal_(encoder.entities.weight)
    with raykg.TripleLoader(graph, "valid", batch_size=16, neighbors=[-1, -1], num_actors=0) as loader:
        batch = next(iter(loader))
    heads = encoder(batch.n_id, batch.edge_index, batch.edge_type)[batch.head_index]
    torch.testing.assert_close(heads, train_rgcn.encode_all(encoder, graph)[batch.head])
    assert not torch.allclose(heads, encoder.entities(batch.head), atol=0.01)
