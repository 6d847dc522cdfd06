"""What importing raykg exports, and what it costs."""

import ast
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
