"""The examples that run in one process follow their formulas, and learn graphs whose rules are known."""

import importlib
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from kge.models import new_model
from train_complex import ComplEx
from train_hard_negatives import losses_of, nearest

import raykg
from raykg.negatives import Uniform

N_ENTITY = 101
# Each relation moves round a circle of entities by its own number of places. Guessing has an MRR of 0.05.
CLOCK = np.random.default_rng(0).permutation(
    [(h, r, (h + r + 1) % N_ENTITY) for h in range(N_ENTITY) for r in range(9)]
)
SPLITS = dict(zip(["test", "valid", "train"], np.split(CLOCK, [40, 80])))
GRAPH = raykg.KGDataset(N_ENTITY, 9, SPLITS)


@pytest.fixture
def folder(tmp_path):
    for split, triples in SPLITS.items():
        np.savetxt(tmp_path / f"{split}.tsv", triples, "place %d\tstep %d\tplace %d")
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example. Gives the MRR of both sides, and all that it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        printed = capsys.readouterr().out
        return float(re.search(r"^both +(\S+)", printed, re.MULTILINE)[1]), printed

    return run


def test_complex_learns_classifies_saves_and_predicts_ten_new_facts(run, folder):
    for split in ("valid", "test"):
        false = (SPLITS[split] + [0, 0, 50]) % N_ENTITY
        np.savetxt(folder / f"{split}_negatives.tsv", false, "place %d\tstep %d\tplace %d")
    mrr, printed = run("train_complex", folder, "--epochs", 15, "--dim", 16, "--out", folder / "out")
    assert mrr > 0.8
    assert float(re.search(r"AUROC ([\d.]+)", printed)[1]) > 0.9
    assert np.shape(pq.read_table(folder / "out/entities.parquet")["embedding"].to_pylist()) == (N_ENTITY, 32)
    head, relation, known = SPLITS["train"][0]
    tails = re.findall(rf"place {head} \| step {relation} \| place (\d+)", printed)
    assert len(set(tails) - {str(known)}) == 10


def test_complex_takes_a_graph_of_plain_ids(run, tmp_path):
    GRAPH.save(tmp_path / "graph")
    _, printed = run("train_complex", tmp_path / "graph", "--epochs", 1, "--dim", 2, "--out", tmp_path / "out")
    assert printed.count("{} | {} | ".format(*SPLITS["train"][0])) == 10


def test_the_loss_of_queries_is_that_of_their_triples():
    graph = raykg.KGDataset(4, 2, {"train": np.array([[0, 0, 1], [0, 0, 2], [3, 1, 0]])})
    torch.manual_seed(0)
    model = ComplEx(graph, 3, dropout=0)
    entities, relations = (torch.complex(*torch.nn.init.normal_(table).chunk(2, 1)) for table in model.parameters())
    head, relation, tail = torch.tensor(graph.triples["train"]).long().T
    scores = ((entities[head] * relations[relation]) @ entities.conj().T).real
    n3 = torch.cat([entities[head], relations[relation], entities[tail]], 1).abs().pow(3).sum(1)
    (batch,) = raykg.QueryLoader(graph, batch_size=2, shuffle=False, num_actors=0)
    expected = torch.nn.functional.cross_entropy(scores, tail, reduction="none") + 0.1 * n3
    torch.testing.assert_close(model.loss(batch, 0.1), expected)


def test_the_loss_of_grouped_and_own_negatives_leaves_out_the_known_triples():
    graph = raykg.KGDataset(5, 1, {"train": [[0, 0, 1], [0, 0, 2], [3, 0, 0], [3, 0, 4]]})
    model, entities = new_model("complex", 1, 6, seed=0).eval(), torch.nn.Embedding(5, 6)
    torch.nn.init.normal_(model.relations.weight)
    negatives = [Uniform(4, group=2), Uniform(3)]
    (batch,) = raykg.TripleLoader(
        graph, batch_size=4, negatives=negatives, corrupt="tail", filter="train", num_actors=0
    )
    for row, loss in enumerate(losses_of(batch, entities, model)):
        known = [1, 2] if batch.head[row] == 0 else [0, 4]
        drawn = torch.cat([batch.group_negative[row // 2], batch.negative[row]])
        ids = batch.head[[row]], batch.tail[[row]], drawn[~torch.isin(drawn, torch.tensor(known))]
        head, tail, negatives = map(entities, ids)
        torch.testing.assert_close(loss, model(head, batch.relation[[row]], tail, negatives)[0])


def test_hard_negatives_are_mined_after_each_epoch_and_served_in_the_next(run, folder, monkeypatch):
    tables, is_mined = [], []

    def recorded_nearest(rows, _):
        tables.append(nearest(rows, 30))
        return tables[-1]

    def checked_losses(batch, *model):
        if tables:
            is_mined.append((batch.negative[:, :, None] == tables[-1][batch.tail, None]).any(-1).all())
        return losses_of(batch, *model)

    monkeypatch.setattr("train_hard_negatives.nearest", recorded_nearest)
    monkeypatch.setattr("train_hard_negatives.losses_of", checked_losses)
    mrr, _ = run("train_hard_negatives", folder, "--epochs", 15, "--dim", 32, "--batch-size", 256)
    assert is_mined == [True] * 14 * 6
    assert mrr > 0.8


def test_the_nearest_rows_leave_out_the_row_itself():
    assert nearest(torch.tensor([[0.0], [1], [5]]), 200).tolist() == [[1, 2], [0, 2], [1, 0]]


def test_the_temporal_model_learns_what_only_the_date_tells(run, tmp_path):
    """The date stands in for the relation, so a model that is blind to it has nine equal answers: an MRR of 0.31."""
    for split, triples in SPLITS.items():
        rows = [f"place {head}\tleads to\tplace {tail}\t2014-01-0{day + 1}\n" for head, day, tail in triples]
        (tmp_path / f"{split}.tsv").write_text("".join(rows))
    settings = "--epochs", 15, "--dim", 16, "--learning-rate", 0.2
    mrr, _ = run("train_temporal", tmp_path / "train.tsv", tmp_path / "test.tsv", *settings)
    assert mrr > 0.7
