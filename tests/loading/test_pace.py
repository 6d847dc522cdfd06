"""How much a loader orders ahead from its actors."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest

import raykg
from helpers import eventually

pytestmark = pytest.mark.usefixtures("cluster")

GRAPH = raykg.KGDataset(1000, 3, {"train": np.random.default_rng(0).integers(3, size=(400_000, 3))})


def bytes_in_use_of_the_ring():
    (ring,) = {
        link.stat().st_blocks for link in Path("/proc/self/fd").iterdir() if "memfd:raykg-" in os.path.realpath(link)
    }
    return 512 * ring


def test_a_trainer_that_never_waits_uses_only_the_front_of_each_slot():
    with raykg.TripleLoader(GRAPH, batch_size=1024, negatives=512, num_actors=1, buffer_size=4) as loader:
        batches = iter(loader)
        assert eventually(lambda: next(batches) and loader.stats()["transports"])
        for _ in itertools.islice(batches, 25):
            assert eventually(lambda: loader.stats()["ring_filled"] >= 2)
        assert bytes_in_use_of_the_ring() <= 4 * (16 << 20) < 0.6 * loader.stats()["ring_bytes"]


def test_every_replica_has_work_at_once(tmp_path):
    def meet(batch, rng):
        """From the second epoch on, it waits until all the actors are here."""
        if (tmp_path / "start").exists():
            (tmp_path / f"{os.getpid()}.here").touch()
            deadline = time.monotonic() + 30
            while len(list(tmp_path.glob("*.here"))) < 5:
                assert time.monotonic() < deadline, "an actor has no call"
                time.sleep(0.01)
        return np.zeros((len(batch["head"]), 1), np.int64)

    negatives = raykg.negatives.Custom(1, meet)
    with raykg.TripleLoader(GRAPH, batch_size=4096, negatives=negatives, num_actors=5, buffer_bytes=3 << 20) as loader:
        assert sum(1 for _ in loader) == len(loader)
        (tmp_path / "start").touch()
        assert sum(1 for _ in loader) == len(loader)
    assert len(list(tmp_path.glob("*.here"))) == 5
