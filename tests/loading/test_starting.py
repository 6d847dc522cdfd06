"""A plain loader makes its first batches itself, while its actors start."""

import itertools
import time

import pytest
import ray

import raykg
from helpers import assert_same_steps, copied, eventually, one_epoch
from whole_graphs import loader, skewed_graph

pytestmark = pytest.mark.usefixtures("cluster")

GRAPH = skewed_graph()
SETTINGS = {"batch_size": 2, "negatives": 3, "filter": "all", "buffer_size": 2, "buffer_bytes": 2000}


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("raykg.loading.stream._HEAD_START_SECONDS", 600)


def test_the_first_batches_do_not_wait_and_the_actors_take_over_with_the_same_bytes(patient, tmp_path):
    def wait_for_word(_):
        while not (tmp_path / "go").exists():
            time.sleep(0.02)

    with loader(GRAPH, num_actors=1, **SETTINGS) as served:
        (actor,) = served.pool.actors
        actor.__ray_call__.remote(wait_for_word)
        batches = iter(served)
        held = list(itertools.islice(batches, 20))
        assert (served.stats()["transports"], served.stats()["calls"]) == ({}, 0)
        (tmp_path / "go").touch()
        assert ray.get(actor.__ray_call__.remote(lambda actor: len(actor._sessions))) == 0  # after its rehearsal
        assert eventually(lambda: held.append(next(batches)) or served.stats()["transports"] == {0: "shared memory"})
        assert len(held) < 200
        assert_same_steps([*held, *map(copied, batches)], one_epoch(loader(GRAPH, **SETTINGS)))
        assert (served.stats()["steps"], served.stats()["restarts"]) == (300, 0)


@pytest.mark.parametrize(("seconds", "fewest", "most"), [(600, 280, 299), (0, 1, 1)], ids=["slow", "hungry"])
def test_actors_that_never_start_are_an_error_in_the_first_epoch(monkeypatch, seconds, fewest, most):
    monkeypatch.setattr("raykg.loading.stream._HEAD_START_SECONDS", seconds)
    monkeypatch.setattr("raykg_actors.pool._PROCESS_BYTES", 1 << 50)
    with loader(GRAPH, num_actors=1, timeout=0.5, **SETTINGS) as served:
        with pytest.raises(TimeoutError, match=r"did not answer.*memory"):
            one_epoch(served)
        assert fewest <= served.state_dict()["step"] <= most


def test_a_users_code_is_kept_to_the_actors(patient, monkeypatch):
    monkeypatch.setattr("raykg_actors.pool._PROCESS_BYTES", 1 << 50)
    with loader(GRAPH, num_actors=1, timeout=0.2, **SETTINGS) as served:
        served.set_negatives(raykg.negatives.Custom(1, lambda *_: pytest.fail("it ran in the consumer")))
        with pytest.raises(TimeoutError):
            next(iter(served))


def test_a_pool_that_is_closed_meanwhile_is_an_error(patient, monkeypatch):
    monkeypatch.setattr("raykg_actors.pool._PROCESS_BYTES", 1 << 50)
    with raykg.QueryLoader(GRAPH, batch_size=1, num_actors=1, buffer_size=2, buffer_bytes=2000) as served:
        batches = iter(served)
        next(batches)
        served.pool.close()
        with pytest.raises(ValueError, match="closed"):
            list(batches)
