"""`version-2` is a store with extra columns and types that are no ranges. It is never written again.

It holds `FIXTURE_WITH_COLUMNS`, in 2 shards with seed 0.
"""

import json
from pathlib import Path

import raykg
from stores import FIXTURE_WITH_COLUMNS, assert_holds, assert_reads_alike

FIXTURE = Path(__file__).with_name("version-2")


def test_it_holds_what_was_written():
    assert json.loads((FIXTURE / "manifest.json").read_text())["version"] == 2
    assert_holds(raykg.open_store(FIXTURE), FIXTURE_WITH_COLUMNS, n_shard=2, seed=0)
    assert_reads_alike(raykg.open_store(FIXTURE), FIXTURE_WITH_COLUMNS)
