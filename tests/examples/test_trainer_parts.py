"""What the trainer examples share, against the obvious slow versions."""

import importlib
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from kge.evaluation import evaluate, filtered_ranks, summary
from kge.inputs import argument_parser, read_and_shard, tail_prediction_sampler
from kge.models import ComplEx, TransE, new_model
from kge.saving import save_embeddings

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


def test_ties_count_half_and_nan_loses():
    scores = torch.tensor([[9.0, 5, 5, 5, 7, 1], [0, 0, 0, 0, 0, 0], [torch.nan, 1, 2, 3, 4, 5]])
    query, answer = torch.tensor([0, 0, 1, 2]), torch.tensor([0, 1, 2, 0])
    assert filtered_ranks(scores, query, answer, torch.tensor([False, True, True, True])).tolist() == [3, 3.5, 7]


def test_evaluation_equals_ranking_one_triple_at_a_time(cluster, graph):
    model, table = random_model(ComplEx, graph)

    def both_ways(triples):
        return [((h, r, t), (t, r + graph.n_relation_type, h)) for h, r, t in triples.tolist()]

    known = {triple for triples in graph.triples.values() for pair in both_ways(triples) for triple in pair}

    def rank(h, r, t):
        scores = model.score(model.query(table[[h]], model.relations.weight[[r]]), table)[0].tolist()
        return 1.0 + sum(score > scores[t] for rival, score in enumerate(scores) if (h, r, rival) not in known)

    ranks = torch.tensor([[rank(*triple) for triple in pair] for pair in both_ways(graph.triples["test"])])
    lines = evaluate(model, table, graph, raykg.Sharding.create(graph.n_entity, 4, seed=0), "test").splitlines()
    assert [line[line.index("MRR") :] for line in lines] == [summary(part) for part in (*ranks.T, ranks)]


def test_one_file_is_split_and_its_labels_stay_text(tmp_path):
    (tmp_path / "graph.tsv").write_text("".join(f"{n:03}\t007\t{n + 1:03}\n" for n in range(40)))
    graph, _ = read_and_shard(arguments(tmp_path / "graph.tsv"))
    assert [len(triples) for triples in graph.triples.values()] == [36, 2, 2]
    model, table = random_model(TransE, graph)
    save_embeddings(model, table, graph, tmp_path)
    saved = pq.read_table(tmp_path / "entities.parquet").to_pydict()
    assert saved == {"label": [f"{n:03}" for n in range(41)], "embedding": table.tolist()}
    assert pq.read_table(tmp_path / "relations.parquet")["label"].to_pylist() == ["007"]


def test_a_graph_without_labels_is_saved_in_the_order_of_its_ids(graph, tmp_path):
    model, table = random_model(TransE, graph)
    save_embeddings(model, table, graph, tmp_path)
    assert pq.read_table(tmp_path / "entities.parquet").to_pydict() == {"embedding": table.tolist()}


def test_an_odd_dim_is_refused_for_complex():
    with pytest.raises(SystemExit, match="must be even, not 5"):
        new_model("complex", 3, 5, seed=0)


def test_a_missing_split_is_refused_before_training(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.txt").write_text("a\tr\tb\n")
    with pytest.raises(SystemExit, match="no valid triples"):
        read_and_shard(arguments(tmp_path))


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
