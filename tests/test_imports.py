"""What importing raykg exports, and what it costs."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import raykg


def test_every_export_resolves():
    assert [getattr(raykg, name).__name__ for name in raykg.__all__] == raykg.__all__


def test_type_checkers_see_the_same_exports():
    stub = ast.parse(Path(raykg.__file__).with_suffix(".pyi").read_text())
    names = [node.asname for node in ast.walk(stub) if isinstance(node, ast.alias)]
    assert sorted(names) == sorted([*raykg.__all__, "negatives", "train"])


def test_importing_is_free_and_a_loader_without_actors_needs_no_ray():
    program = """
import os, sys
environment = dict(os.environ)
import raykg
assert not {"numpy", "torch", "ray"} & set(sys.modules) and dict(os.environ) == environment
import helpers
assert helpers.one_epoch(helpers.in_process(helpers.rigid_sampler(helpers.partitioned())))
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_nothing_imports_ray_before_it_can_be_kept_on_loopback(tmp_path):
    program = """
import sys
import helpers, pytest, raykg, raykg.local_ray, raykg.train

def stop():
    raise InterruptedError(f"imported: {'ray' in sys.modules}")

raykg.local_ray._local_variables = stop
graph = raykg.KGDataset(200, 5, {"train": helpers.random_triples()})
for start in (
    lambda: raykg.Loader(helpers.rigid_sampler(helpers.partitioned()), actor_options={"num_cpus": 0}),
    lambda: raykg.TripleLoader(graph, batch_size=8, negatives=2, filter="train"),
    lambda: raykg.QueryLoader(sys.argv[2], batch_size=8),
    lambda: raykg.prepare(graph, sys.argv[1], 2),
):
    with pytest.raises(InterruptedError, match="imported: False"):
        start()
"""
    store = Path(__file__).parent / "store" / "version-2"
    command = [sys.executable, "-c", program, tmp_path / "store", store]
    subprocess.run(command, check=True, env={**os.environ, "RAY_ADDRESS": "local"})
