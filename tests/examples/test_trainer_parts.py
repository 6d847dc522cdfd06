"""What the trainer examples share, against the obvious slow versions."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from kge.inputs import argument_parser, read_graph, tail_prediction_sampler
from kge.models import ComplEx, TransE, new_model

import raykg
from helpers import in_process, random_triples


def arguments(*words):
    return argument_parser(None, epochs=1).parse_args(list(map(str, words)))


def random_model(kind, graph, dim=6):
    torch.manual_seed(0)
    model = kind(graph.n_relation_type, dim).eval()
    torch.nn.init.normal_(model.relations.weight)
    return model, torch.randn(graph.n_entity, dim)


@pytest.fixture
def graph():
    return raykg.KGDataset.from_triples(torch.tensor(random_triples(900, 30, 3)).unique(dim=0))


def test_scores_follow_their_formulas():
    head, relation, tail = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0))
    h, r, t = (torch.complex(*rows.chunk(2, -1)) for rows in (head, relation, tail))
    formulas = {ComplEx: (h * r * t.conj()).sum(-1).real, TransE: -(head + relation - tail).norm(dim=-1)}
    for kind, expected in formulas.items():
        model = kind(1, 6).eval()
        torch.testing.assert_close(model.score(model.query(head, relation), tail).diagonal(), expected)


def test_one_file_is_split_and_its_labels_stay_text(tmp_path):
    (tmp_path / "graph.tsv").write_text("".join(f"{h:03}\t007\t{t:03}\n" for h in range(20) for t in range(20)))
    graph = read_graph(arguments(tmp_path / "graph.tsv"))
    assert graph.splits == pytest.approx({"train": 360, "valid": 20, "test": 20}, abs=15)
    assert (graph.entity_dict, graph.relation_dict) == ([f"{n:03}" for n in range(20)], ["007"])


def test_an_odd_dim_is_refused_for_complex():
    with pytest.raises(SystemExit, match="must be even, not 5"):
        new_model("complex", 3, 5, seed=0)


def test_a_missing_split_is_refused_before_training(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.txt").write_text("a\tr\tb\n")
    with pytest.raises(SystemExit, match="no valid triples"):
        read_graph(arguments(tmp_path))


def test_the_ipu_replicas_compute_a_plain_tables_loss(graph, monkeypatch):
    """PopTorch is absent, so this covers only the replica's arithmetic, with the collective done by hand."""
    sharding = raykg.Sharding.create(graph.n_entity, 4, seed=0)
    sampler = tail_prediction_sampler(graph, sharding, arguments("--shard-bs", 64))
    (model, table), sent = random_model(ComplEx, graph), {}

    def all_to_all(rows, n_shard):
        sent[shard] = rows
        return torch.stack([sent.get(source, rows)[shard] for source in range(n_shard)])

    for name, members in {
        "poptorch": {"identity_loss": lambda losses, reduction: getattr(losses, reduction)()},
        "poptorch_experimental_addons": {"collectives": SimpleNamespace(all_to_all_single_cross_replica=all_to_all)},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    replicas = [importlib.import_module("train_poptorch").Replica(rows, model) for rows in sharding.shard_table(table)]
    batch, losses = next(iter(in_process(sampler, layout="ipu"))), {}
    for shard, replica in 2 * list(enumerate(replicas)):  # the first round finds out what each sends
        losses[shard] = replica(**{name: field[[shard]] for name, field in batch.items()})

    plain = next(iter(in_process(sampler, layout="global")))
    assert not plain.triple_mask.all()
    expected = model(table[plain.head], plain.relation, table[plain.tail], table[plain.negative[:, :, 0]])
    torch.testing.assert_close(torch.stack(list(losses.values())), (expected * plain.triple_mask)[0].mean(-1))
