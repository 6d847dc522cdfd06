"""Which Ray is chosen, and what it finds when it is imported. Ray is a stand-in, so nothing unconfined can start."""

import logging
import os
import site
import socket
import sys
from pathlib import Path

import pytest

from forking import in_forked_child
from raykg import joined_or_local_ray
from raykg.local_ray import _token_variables, ensure_ray, local_ray, uses_a_cluster

LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
STAND_IN = """
import os, sys, types
environment = dict(os.environ)
calls, processes = [], {}
def start_ray_process(command, process_type, fate_share, env_updates=None):
    processes[process_type] = {**os.environ, **(env_updates or {})}
services = types.SimpleNamespace(start_ray_process=start_ray_process)
sys.modules["ray._private"] = sys.modules[__name__]
def init(address, **options):
    calls.append((address, options))
    for name in ["gcs_server", "dashboard", "raylet"] * (address == "local"):
        services.start_ray_process([name, "--session-dir=" + os.environ["RAY_TMPDIR"]], name, fate_share=True)
def shutdown(): calls.append("shutdown")
def is_initialized(): return bool(calls) and calls[-1] != "shutdown"
def get_runtime_context(): return types.SimpleNamespace(gcs_address=calls[-1][0])
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user with an empty home and no settings, who has not imported Ray."""
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/ray.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in ("ray", "ray._private"):
        monkeypatch.setitem(sys.modules, name, None)  # so that whatever was there, or was not, is put back
        del sys.modules[name]
    _token_variables.cache_clear()
    (tmp_path / "home").mkdir()
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "RAY_TMPDIR": str(tmp_path)})
    return tmp_path / "home"


@pytest.fixture
def listening():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def silent():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def note_cluster(address):
    folder = Path(os.environ["RAY_TMPDIR"], "ray")
    folder.mkdir()
    (folder / "ray_current_cluster").write_text(address)


@pytest.mark.parametrize("setting", [{}, {"RAY_ADDRESS": ""}, {"RAY_ADDRESS": "local"}])
def test_with_no_cluster_a_confined_ray_starts(home, setting):
    os.environ.update(setting)
    before = dict(os.environ)
    with joined_or_local_ray() as joined:
        ray = sys.modules["ray"]
        assert joined is None
        assert os.environ["HOME"] == ray.environment["HOME"] == ray.processes["raylet"]["HOME"] == str(home)
    assert Path(ray.processes["dashboard"]["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert ray.services.start_ray_process is ray.start_ray_process
    for name in (LOOPBACK, "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        assert ray.environment[name] == "0"
    assert ray.processes["dashboard"]["PYTHONUSERBASE"] == site.getuserbase()
    assert "XDG_CACHE_HOME" not in ray.environment
    (address, options), last = ray.calls
    assert (address, options["include_dashboard"], last) == ("local", False, "shutdown")
    assert os.environ == {**before, LOOPBACK: "0"}
    assert not list(home.iterdir())


@pytest.mark.parametrize("announce", [note_cluster, lambda address: os.environ.update(RAY_ADDRESS=address)])
def test_a_cluster_is_joined_with_the_users_own_environment(listening, announce):
    announce(listening)
    before = dict(os.environ)
    with joined_or_local_ray() as joined:
        assert joined == sys.modules["ray"].calls[0][0] == listening
    assert sys.modules["ray"].environment == before


def test_the_note_of_a_cluster_that_is_gone_is_passed_over(silent):
    note_cluster(silent)
    with pytest.warns(UserWarning, match="is gone"), joined_or_local_ray() as joined:
        assert joined is None


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_off_linux_only_ray_client_leads_to_other_machines(listening, monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    for address, is_cluster in {"local": False, listening: platform == "linux", f"ray://{listening}": True}.items():
        os.environ["RAY_ADDRESS"] = address
        assert uses_a_cluster() == is_cluster


def test_a_wrong_ray_address_is_an_error(silent):
    os.environ["RAY_ADDRESS"] = silent
    with pytest.raises(ConnectionError, match="RAY_ADDRESS"), joined_or_local_ray():
        pass


def test_a_ray_that_this_process_has_already_is_used_and_left_running():
    with local_ray(num_cpus=1):
        with joined_or_local_ray() as joined:
            assert joined
        with pytest.raises(RuntimeError, match="connected to a Ray already"), local_ray():
            pass
        ((_, options),) = sys.modules["ray"].calls
        assert options["num_cpus"] == 1


def test_it_refuses_to_start_a_ray_that_was_imported_unconfined():
    import ray

    with pytest.raises(RuntimeError, match="imported already"), local_ray():
        pass
    assert not ray.calls


def test_every_process_gets_the_users_own_token_if_there_is_one(home):
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text("secret")
    with local_ray():
        for environment in sys.modules["ray"].processes.values():
            assert environment["RAY_AUTH_TOKEN_PATH"] == str(home / ".ray/auth_token")
            assert "RAY_AUTH_TOKEN" not in environment


def test_a_forked_child_that_leaves_the_block_does_not_stop_ray():
    block = local_ray()
    with block:
        assert in_forked_child(lambda: block.__exit__(None, None, None) or sys.modules["ray"].is_initialized()) is True


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_lasting_ray_is_as_quiet_and_on_loopback_unless_ray_was_imported(is_imported):
    if is_imported:
        import ray
    ensure_ray(lambda: __import__("ray"))
    ensure_ray()
    ray = sys.modules["ray"]
    assert ray.calls == [
        ("local", {"logging_level": logging.ERROR, "log_to_driver": False, "include_dashboard": False})
    ]
    assert Path(ray.processes["dashboard"]["HOME"], "ray_bootstrap_config.yaml").exists()
    assert ray.processes["raylet"]["RAY_USAGE_STATS_ENABLED"] == "0"
    assert ray.processes["raylet"]["RAY_AUTH_TOKEN"] == os.environ["RAY_AUTH_TOKEN"]
    assert ray.environment.get(LOOPBACK) == ray.processes["raylet"].get(LOOPBACK) == (None if is_imported else "0")


def test_a_lasting_ray_is_the_running_cluster_if_there_is_one(listening):
    note_cluster(listening)
    before = dict(os.environ)
    ensure_ray()
    assert (sys.modules["ray"].calls, os.environ) == ([(listening, {})], before)
