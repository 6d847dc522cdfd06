import runpy
from pathlib import Path

import pytest
import transformers

from raykg import generated_graph

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_bert.py"


@pytest.mark.usefixtures("cluster")
def test_the_loss_falls_and_the_model_is_ranked(tmp_path, monkeypatch, capsys):
    graph = generated_graph()
    words = sorted({word for label in (*graph.entity_dict, *graph.relation_dict) for word in label.lower().split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--tokenizer", str(tmp_path), "--steps", "40", "--rows", "5"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(losses) == 10
    assert losses[-1] < 0.8 * losses[0]
    name, mrr, *_, n_queries = lines[-1].split()
    assert (name, n_queries) == ("both", "10")
    assert 1 / 51 <= float(mrr) <= 1
