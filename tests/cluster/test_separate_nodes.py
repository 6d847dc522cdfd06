"""Runs on_separate_nodes.py. It needs a process of its own, in new namespaces, to be the cluster's head node."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.namespaces import isolated, why_not_isolated


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_on_separate_nodes():
    pytest.importorskip("ray", minversion="2.49", reason="label selectors need Ray 2.49")
    if reason := why_not_isolated():
        pytest.skip(reason)
    scenarios = Path(__file__).with_name("on_separate_nodes.py")
    assert subprocess.run(isolated(sys.executable, "-m", "pytest", "-v", str(scenarios))).returncode == 0
