"""Each trainer learns the generated graph, on which guessing has an MRR of about 0.003."""

import importlib
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from kge.models import ComplEx

from raykg import generated_graph
from train.quick import quick_ray_train


@pytest.fixture
def train_example(cluster, monkeypatch, capsys):
    """Runs a trainer on the shared cluster. Gives each epoch's loss and the final MRR, as it prints them."""

    def train_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr("kge.inputs.N_NEGATIVE", 64)
        with quick_ray_train():
            importlib.import_module(name).main()
        printed = capsys.readouterr().out
        (mrr,) = re.findall(r"both +(?:MRR )?(\S+)", printed)
        return [float(loss) for loss in re.findall(r"loss (\S+)", printed)], float(mrr)

    return train_example


@pytest.mark.slow
def test_sharded_complex_learns_and_saves_what_it_learnt(train_example, tmp_path):
    losses, mrr = train_example("train_sharded", "--epochs", 5, "--dim", 32, "--shard-bs", 512, "--out", tmp_path)
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 2
    assert mrr > 0.5
    assert (tmp_path / "log.txt").read_text().startswith("epoch 1  loss ")

    graph = generated_graph()
    entities = pq.read_table(tmp_path / "entities.parquet").to_pydict()
    relations = pq.read_table(tmp_path / "relations.parquet").to_pydict()
    assert (entities["label"], relations["label"]) == (list(graph.entity_dict), list(graph.relation_dict))
    model = ComplEx(graph.n_relation_type, 32)
    model.relations.load_state_dict({"weight": torch.tensor(relations["embedding"] + relations["inverse_embedding"])})
    assert model.evaluate(torch.tensor(entities["embedding"]), graph, "valid").mrr == pytest.approx(mrr, abs=1e-4)


@pytest.mark.slow
def test_data_parallel_transe_learns(train_example, tmp_path):
    arguments = "--model", "transe", "--epochs", 2, "--dim", 32, "--batch-size", 1024, "--out", tmp_path
    losses, mrr = train_example("train_data_parallel", *arguments)
    assert losses[-1] < losses[0]
    assert mrr > 0.3


@pytest.mark.slow
def test_a_pykeen_model_learns(train_example):
    losses, mrr = train_example("train_pykeen", "--epochs", 6, "--dim", 32, "--batch-size", 1024)
    assert losses[-1] < losses[0] / 2
    assert mrr > 0.3


def test_neither_raykg_train_nor_a_trainer_imports_ray():
    """The exchange must work without Ray Train, and a local Ray can be confined only before Ray is imported."""
    code = "import sys, raykg.train, train_sharded, train_data_parallel; assert 'ray' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
