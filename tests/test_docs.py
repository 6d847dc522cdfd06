"""The manual's Python runs, its links lead somewhere, and it lists every public name."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

import raykg

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_PYTHON = [name for name, page in PAGES.items() if BLOCK.search(page.read_text())]
# Each with its lowest MRR. Only the tutorial splits by pair, which leaves no inverse of a test triple in train.
FOR_NEWCOMERS = {"README.md": 0.45, "tutorial.md": 0.25}
GUIDES = [name for name in WITH_PYTHON if name not in FOR_NEWCOMERS]
OPTIONAL = ["transformers", "torch_geometric"]  # a block that uses one is left out where it is not installed
MARKS = {"training.md": pytest.mark.slow}


@pytest.mark.parametrize("name", FOR_NEWCOMERS)
def test_a_first_example_runs_as_pasted_in_an_empty_folder_and_learns(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile("\n".join(BLOCK.findall(PAGES[name].read_text())), name, "exec"), {"__name__": "__main__"})
    (mrr,) = re.findall(r"^both +(\S+)", capsys.readouterr().out, re.MULTILINE)
    assert float(mrr) > FOR_NEWCOMERS[name]  # chance is 0.003


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in GUIDES])
def test_a_pages_python_runs_as_pasted_in_an_empty_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import ray.train" in PAGES[name].read_text():
        pytest.importorskip("ray.train.v2")
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(PAGES[name].read_text()):
        if all(importlib.util.find_spec(library) for library in OPTIONAL if library in block):
            exec(compile(block, name, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_the_api_every_name():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text())) == set(PAGES) - {"README.md"}
    listed = re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\| (.*?) \|", PAGES["api.md"].read_text(), re.MULTILINE)))
    inner = [f"{module}.{name}" for module in ("negatives", "train") for name in getattr(raykg, module).__all__]
    assert set(listed) - {"raykg."} == {*raykg.__all__, *inner}
