"""Confines every Ray that the tests start, in this process or a child, to loopback and to a throwaway folder."""

import atexit
import os
import shutil
import signal
import site
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Under /tmp, because Ray's socket paths must be short.
_home = Path(tempfile.mkdtemp(prefix="raykg-", dir="/tmp"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
# Without this file, a head node asks the cloud metadata addresses where it runs.
(_home / "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    PYTHONUSERBASE=site.getuserbase(),
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    HOME=str(_home),
    RAY_TMPDIR=str(_home),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_metrics_report_interval_ms="2000",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # torch's threads spin, and would fight the actors for the cores
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """A compressed file holds the time at which it was made, and all of pytest's jobs must give a test one name."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("ray")


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background jobs ignore it, as do their children, and Ray Train leaves a handler that swallows it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def starts_ray_only_if_marked(request):
    from raykg_actors.forks import ray_is_usable

    was_running = ray_is_usable()
    yield
    assert was_running or not ray_is_usable() or request.node.get_closest_marker("ray"), "mark this test `ray`"


@pytest.fixture(scope="session")
def cluster():
    """A local Ray with two CPUs, shared by all the tests that need one."""
    import ray

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=500 << 20, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def shared_pool(cluster):
    """One actor that holds `helpers.partitioned()`, for tests that leave it as they found it."""
    import raykg
    from helpers import partitioned

    with raykg.PartitionPool(partitioned(), 1) as pool:
        yield pool


@pytest.fixture(params=["in process", pytest.param("on an actor", marks=pytest.mark.ray)])
def either_way(request):
    """A loader's options: first for no actors, and then for the shared pool."""
    return {"num_actors": 0} if request.param == "in process" else {"pool": request.getfixturevalue("shared_pool")}
