"""The manual's Python runs, its links lead somewhere, and it lists every public name."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import raykg
from helpers import rigid_sampler, uniform_negatives

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def write_files():
    """Those that the manual speaks of."""
    graph = raykg.generated_graph()
    Path("graph").mkdir()
    for split, triples in graph.triples.items():
        labels = [[graph.entity_dict[h], graph.relation_dict[r], graph.entity_dict[t]] for h, r, t in triples[:3000]]
        pd.DataFrame(labels).to_csv(f"graph/{split}.tsv", sep="\t", header=False, index=False)
    Path("kg.csv").write_text("x_index,x_type,relation,y_index,y_type\n0,drug,treats,1,disease\n")
    Path("edges.tsv").write_text("head\trelation\ttail\naspirin\ttreats\tflu\n")
    pd.read_csv("edges.tsv", sep="\t").to_csv("edges.sif.gz", sep="\t", index=False)
    Path("nodes.tsv").write_text("id\tkind\naspirin\tdrug\nflu\tdisease\n")
    Path("nodes.csv").write_text("key,class\naspirin,drug\nflu,disease\n")


def sampling_names():
    """What the example in batches.md defines, which other pages take as given."""
    dataset = raykg.KGDataset.read("graph")
    sharding = raykg.Sharding.create(dataset.n_entity, 4, seed=0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    negatives = uniform_negatives(triples)
    return {**locals(), "raykg": raykg, "sampler": rigid_sampler(triples, negatives, shard_bs=128)}


def inputs_names():
    Path("ratings.csv").write_text("user_id,movieId,rating\n1,1,5\n")
    Path("links.csv").write_text("source,target,weight\naspirin,flu,0.5\n")
    array = np.array([[0, 0, 1], [1, 0, 2]] * 5)
    factory = pytest.importorskip("pykeen.triples").TriplesFactory.from_labeled_triples(array.astype(str))
    df = pd.DataFrame({"drug": ["aspirin"] * 9, "effect": "treats", "disease": "flu"})
    table, types = df.set_axis(["head", "relation", "tail"], axis=1), {"aspirin": "drug", "flu": "disease"}
    return {**locals(), "test_factory": factory}


def store_names():
    raykg.prepare("graph", "store", 8)
    return {}


def training_names():
    pytest.importorskip("ray.train.v2")
    return sampling_names()


def sharded_table_names():
    return {**sampling_names(), "my_loss": lambda head, relation, tail, *_: (head * tail).sum()}


GIVEN = {
    "inputs.md": inputs_names,
    "store.md": store_names,
    "training.md": training_names,
    "sharded-table.md": sharded_table_names,
}


WITH_PYTHON = [name for name, page in PAGES.items() if BLOCK.search(page.read_text())]
FOR_NEWCOMERS = ["README.md", "tutorial.md"]
GUIDES = [name for name in WITH_PYTHON if name not in FOR_NEWCOMERS]
MARKS = {"training.md": pytest.mark.slow}


@pytest.mark.parametrize("name", FOR_NEWCOMERS)
def test_a_first_example_runs_as_pasted_in_an_empty_folder_and_learns(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile("\n".join(BLOCK.findall(PAGES[name].read_text())), name, "exec"), {"__name__": "__main__"})
    (mrr,) = re.findall(r"^both +(\S+)", capsys.readouterr().out, re.MULTILINE)
    assert float(mrr) > 0.45  # chance is 0.003


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in GUIDES])
def test_a_pages_python_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()
    names = {"__name__": "__main__", **GIVEN.get(name, sampling_names)()}
    for block in BLOCK.findall(PAGES[name].read_text()):
        if "import transformers" not in block or importlib.util.find_spec("transformers"):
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
