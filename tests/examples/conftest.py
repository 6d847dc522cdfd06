"""Lets the tests, and the Ray workers that they start, import the examples as a script in that folder would."""

import os
import sys
from pathlib import Path

EXAMPLES = str(Path(__file__).parents[2] / "examples")
sys.path.append(EXAMPLES)
os.environ["PYTHONPATH"] += os.pathsep + EXAMPLES
