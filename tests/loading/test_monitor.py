import re
import urllib.error
import urllib.request
import warnings
from pathlib import Path

import pytest
import ray

import raykg
from helpers import eventually, in_process, one_epoch, partitioned, rigid_sampler
from raykg.loading import monitor
from whole_graphs import loader, skewed_graph

SAMPLER = rigid_sampler(partitioned())


def warnings_after(waits, transports):
    """`waits` is the seconds waited in each window of 10, after a slow start."""
    watcher, stats = monitor.Monitor(in_process(SAMPLER)._handle), {"wait_seconds": 60.0, "transports": transports}
    watcher.begin(60.0, stats)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, seconds in enumerate(waits, 1):
            stats["wait_seconds"] += seconds
            assert watcher.is_due(60.0 + 10 * number)
            watcher.review(60.0 + 10 * number, stats)
    return [str(warning.message) for warning in caught]


def test_a_slow_start_and_short_waits_pass_in_silence():
    assert warnings_after([0.1, 2.9, 0], {0: "shared memory"}) == []


@pytest.mark.parametrize(
    ("transports", "remedy"),
    [({}, "made ahead"), ({0: "shared memory"}, "if CPUs are free"), ({0: "object store"}, "the trainer's node")],
)
def test_long_waits_give_one_warning_with_the_remedy(transports, remedy):
    (message,) = warnings_after([1, 6, 9, 9], transports)
    assert "60% of the last 10 s" in message
    assert remedy in message


def test_a_loader_reports_to_its_monitor(monkeypatch):
    monkeypatch.setattr(monitor, "WINDOW_SECONDS", 0.0)
    monkeypatch.setattr(monitor, "_TOO_MUCH_WAITING", 0.0)
    with pytest.warns(UserWarning, match="waited for data") as caught:
        one_epoch(in_process(SAMPLER))
    assert len(caught) == 1


def test_new_negatives_do_not_repeat_the_warning(monkeypatch):
    monkeypatch.setattr(monitor, "WINDOW_SECONDS", 0.0)
    monkeypatch.setattr(monitor, "_TOO_MUCH_WAITING", 0.0)
    served = loader(skewed_graph())
    with pytest.warns(UserWarning, match="waited for data") as caught:  # noqa: PT031
        for n_negative in (1, 2):
            served.set_negatives(n_negative)
            one_epoch(served)
    assert len(caught) == 1


@pytest.mark.usefixtures("cluster")
def test_stats_reach_prometheus():
    pytest.importorskip("prometheus_client", reason="Ray serves metrics only with ray[default]")
    # No other test has eight shards in one padded consumer, so these series are this loader's alone.
    sampler = raykg.PaddedBatchSampler(raykg.AnswerLists(partitioned(n_shard=8)), 4, 2, seed=0)
    with raykg.Loader(sampler, num_actors=1) as loader:
        one_epoch(loader)
    stats, address = loader.stats(), f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"

    token = Path.home() / ".ray" / "auth_token"  # the tests' own; older Rays have none
    headers = {"Authorization": f"Bearer {token.read_text().strip()}"} if token.exists() else {}

    def served():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(address, headers=headers)) as page:
                found = re.findall(r'ray_raykg_(\w+)\{.*batches="padded".*shards="0-7".*\} (\S+)', page.read().decode())
        except urllib.error.URLError:
            return {}
        return {name: float(value) for name, value in found}

    wanted = {"steps_total": stats["steps"], "samples_total": stats["samples"], "padding_share": stats["padding_share"]}
    assert eventually(lambda: wanted.items() <= served().items(), 60), served()
