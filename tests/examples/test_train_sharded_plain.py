"""Plain batches with a sharded table, on the generated graph, where guessing has an MRR of about 0.003."""

import re
import sys

import pyarrow.parquet as pq
import pytest
import torch
import train_sharded_plain
from kge.models import ComplEx

import raykg
from train.quick import quick_ray_train


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_it_learns_and_its_sharded_evaluation_equals_that_of_the_saved_table(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--epochs=3", "--dim=32", "--shard-bs=512", f"--out={tmp_path}"])
    monkeypatch.setattr(train_sharded_plain, "N_NEGATIVE", 64)
    with quick_ray_train():
        train_sharded_plain.main()
    printed = capsys.readouterr().out
    first, _, last = map(float, re.findall(r"loss (\S+)", printed))
    (mrr,) = map(float, re.findall(r"both +(\S+)", printed))
    assert last < first / 2
    assert mrr > 0.5

    graph = raykg.generated_graph()
    table = torch.tensor(pq.read_table(tmp_path / "entities.parquet")["embedding"].to_pylist())
    saved = pq.read_table(tmp_path / "relations.parquet").to_pydict()
    relations = torch.tensor(saved["embedding"] + saved["inverse_embedding"])
    model = ComplEx(graph.n_relation_type, 32).eval()

    def score(queries, candidates):
        return model.score(model.query(table[queries.entity], relations[queries.relation]), table[candidates])

    assert raykg.evaluate(score, graph, "valid", inverse=True).mrr == pytest.approx(mrr, abs=1e-4)
