"""The formats that docs/development.md adds, with nothing but what it shows."""

import re
import sys
from pathlib import Path

import pytest

from raykg import KGDataset
from raykg.readers import formats
from raykg.readers.formats import registry
from readers.graphs import table

PAGE = (Path(__file__).parents[3] / "docs/development.md").read_text()
ROWS = [("aspirin", "treats", "flu"), ("flu", "causes", "fever")]


@pytest.fixture(autouse=True)
def documented_formats(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("formats")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
    section = PAGE[PAGE.index("## Adding an input format") :]
    blocks = re.findall(r"^```py\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[:4]
    for module, line in zip(blocks[::2], blocks[1::2]):
        ((name, format),) = eval(f"{{{line}}}", vars(registry)).items()
        (folder / f"{name}.py").write_text(module)
        monkeypatch.setitem(registry.FILE_FORMATS, name, format)
        monkeypatch.delitem(sys.modules, f"{formats.__name__}.{name}", raising=False)


def labelled(graph):
    return [(graph.entity_dict[h], graph.relation_dict[r], graph.entity_dict[t]) for h, r, t in graph.triples["train"]]


def test_a_table(tmp_path):
    pytest.importorskip("pyarrow.orc").write_table(table(ROWS), str(tmp_path / "train.orc"))
    assert labelled(KGDataset.read(tmp_path)) == ROWS
    with pytest.raises(ValueError, match="delimiter=',' does not apply to the orc format"):
        KGDataset.read(tmp_path, delimiter=",")
    (tmp_path / "train.orc").write_text("no table")
    with pytest.raises(ValueError, match=r"train\.orc.*could not be read as ORC"):
        KGDataset.read(tmp_path)


def test_a_record_on_each_line(tmp_path):
    (tmp_path / "g.pl").write_text("% medicine\ntreats(aspirin, flu).\n\ncauses(flu, fever).\nnonsense\n")
    assert labelled(KGDataset.read(tmp_path / "g.pl", format="facts", skip_bad_rows=True)) == ROWS
    with pytest.raises(ValueError, match=r"line 5: expected relation\(head, tail\)"):
        KGDataset.read(tmp_path / "g.pl")
