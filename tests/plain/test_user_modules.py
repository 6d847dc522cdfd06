"""A user's code runs as the driver has it when it is given, in whichever module it was defined."""

import importlib
import sys

import pytest

import raykg
from helpers import partitioned, uniform_negatives
from raykg.negatives import Custom

GRAPH = raykg.KGDataset(200, 1, {"train": [[0, 0, 1], [1, 0, 2]]})
FILES = {
    "__init__.py": "",
    "settings.py": "import threading\nLOCK, BASE, STEP = threading.Lock(), 0, 0\ndef step(): return STEP",
    "late.py": "VALUE = 7",
    "code.py": """
import functools
import numpy as np
import raykg
from . import settings

OWN = 0

@functools.lru_cache(maxsize=None)
def own():
    return OWN

def draw(batch, rng):
    return np.full((len(batch["head"]), 1), own() + settings.BASE + settings.step())

class Miner:
    def __call__(self, batch, rng):
        return draw(batch, rng)

def importing(batch, rng):
    from .late import VALUE
    return np.full((len(batch["head"]), 1), VALUE)

def locking(batch, rng):
    return settings.LOCK

class Mark(raykg.Stage):
    def fields(self, layout):
        return {"mark": layout.per_triple("int32")}

    def fill(self, work):
        work.put("mark", np.full_like(work.rows, OWN + settings.BASE))

class Sampler(raykg.RigidShardedBatchSampler):
    def batch_stages(self, layout):
        return [*super().batch_stages(layout), Mark()]
""",
}


def imported(folder, monkeypatch):
    (folder / "my_project").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / "my_project" / name).write_text(text)
    for name in [name for name in sys.modules if name.startswith("my_project")]:
        del sys.modules[name]
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module("my_project.code")


def drawn(draw, options):
    return raykg.TripleLoader(GRAPH, batch_size=2, negatives=Custom(1, draw), **options)


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_function_has_its_modules_variables_as_they_were(either_way, tmp_path, monkeypatch, folder):
    code, loaders = imported(tmp_path / folder, monkeypatch), []
    for number, draw in enumerate([code.draw, code.Miner()], 1):
        code.OWN, code.settings.BASE, code.settings.STEP = number, 10 * number, 30 * number
        loaders.append(drawn(draw, either_way))
    code.OWN = code.settings.BASE = 0
    assert [next(iter(each)).negative.unique().item() for each in loaders] == [41, 82]


def test_a_function_may_import_a_neighbour(either_way, tmp_path, monkeypatch):
    code = imported(tmp_path, monkeypatch)
    assert next(iter(drawn(code.importing, either_way))).negative.unique().item() == 7


def test_a_variable_that_cannot_be_copied_gives_the_remedy(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"must pickle.*lock.*inside the function"):
        drawn(imported(tmp_path, monkeypatch).locking, {"num_actors": 0})


def test_a_stage_has_its_modules_variables_too(either_way, tmp_path, monkeypatch):
    code, triples = imported(tmp_path, monkeypatch), partitioned()
    for number in (1, 2):
        code.OWN, code.settings.BASE = number, 10 * number
        with raykg.Loader(code.Sampler(triples, uniform_negatives(triples), 16, 1, 0), **either_way) as loader:
            assert next(iter(loader)).mark.unique().item() == 11 * number
