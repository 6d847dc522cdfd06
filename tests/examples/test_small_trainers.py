"""The examples that run in one process follow their formulas, and learn graphs whose rules are known."""

import importlib
import itertools
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from train_complex import ComplEx
from train_hard_negatives import nearest
from train_rotate import MARGIN, RotatE

import raykg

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


def test_rotate_gives_a_triple_one_score_from_either_end():
    torch.manual_seed(0)
    model, (head, relation, tail) = RotatE(GRAPH, 4), torch.tensor(CLOCK[:9]).T
    expected = MARGIN - (model.points(head) * (1j * model.angles[relation]).exp() - model.points(tail)).abs().sum(1)
    for given, answer, wants_head in [(head, tail, False), (tail, head, True)]:
        torch.testing.assert_close(model(given, relation, torch.tensor(wants_head), answer).diagonal(), expected)


def test_rotate_ignores_known_negatives_even_if_a_row_has_no_other():
    everything = raykg.KGDataset(3, 1, {"train": np.array(list(itertools.product(range(3), [0], range(3))))})
    (batch,) = raykg.TripleLoader(everything, batch_size=9, negatives=4, filter="train", num_actors=0)
    model = RotatE(everything, 4)
    true = model(batch.head, batch.relation, torch.tensor(False), batch.tail[:, None])
    torch.testing.assert_close(model.loss(batch), -torch.nn.functional.logsigmoid(true).mean())


def test_rotate_learns(run, folder):
    mrr, _ = run("train_rotate", folder, "--epochs", 30, "--dim", 16, "--negatives", 8)
    assert mrr > 0.5


def test_hard_negatives_are_mined_after_each_epoch_and_served_in_the_next(run, folder, monkeypatch):
    tables, is_mined, loss = [], [], RotatE.loss

    def recorded_nearest(rows, _):
        tables.append(nearest(rows, 30))
        return tables[-1]

    def checked_loss(model, batch):
        if tables:
            neighbors = tables[-1][torch.where(batch.corrupt_head, batch.head, batch.tail)]
            is_mined.append((batch.negative[:, 4:, None] == neighbors[:, None]).any(-1).all())
        return loss(model, batch)

    monkeypatch.setattr("train_hard_negatives.nearest", recorded_nearest)
    monkeypatch.setattr(RotatE, "loss", checked_loss)
    mrr, _ = run("train_hard_negatives", folder, "--epochs", 30, "--dim", 16, "--negatives", 8)
    assert is_mined == [True] * 29 * 4
    assert mrr > 0.5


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
