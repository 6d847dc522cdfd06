"""What importing raykg costs, and which way its imports point."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import raykg
import raykg_actors

BELOW_KERNELS = {"checks", "readers", "graph"}
BELOW_LOADING = {*BELOW_KERNELS, "kernels", "batches", "collation", "store"}
MAY_IMPORT = {
    "readers": {"checks"},
    "graph": {"checks", "readers"},
    "kernels": BELOW_KERNELS,
    "store": {*BELOW_KERNELS, "forks"},
    "loading": {*BELOW_LOADING, "raykg_actors"},
}


def layers_imported_by(folder):
    nodes = [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    paths = [name.split(".") for name in names if name.startswith("raykg")]
    return {path[-1] if len(path) == 1 else path[path[0] == "raykg"] for path in paths} - {folder.name, "__version__"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    assert layers_imported_by(Path(raykg.__file__).parent / layer) <= MAY_IMPORT[layer]


def test_the_actors_know_nothing_of_raykg():
    assert not layers_imported_by(Path(raykg_actors.__file__).parent)


def test_every_export_resolves():
    assert [getattr(raykg, name).__name__ for name in raykg.__all__] == raykg.__all__


def test_type_checkers_see_the_same_exports():
    stub = ast.parse(Path(raykg.__file__).with_suffix(".pyi").read_text())
    names = [node.asname for node in ast.walk(stub) if isinstance(node, ast.alias)]
    assert sorted(names) == sorted([*raykg.__all__, "train"])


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
