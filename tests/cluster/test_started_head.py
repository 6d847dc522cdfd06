"""Programs on a cluster that outlives them: the job in deploy/, and drivers that end in every way."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray

import raykg
from cluster.head import RAY, running, started_head
from cluster.streams import SAMPLER
from helpers import eventually, is_gone, rings_mapped_by
from raykg import generated_graph

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module")
def head():
    with started_head('--labels={"role": "loader"}') as environment:
        yield environment


def test_the_job_runs_from_the_built_wheel(head, tmp_path):
    pytest.importorskip("hatchling", reason="builds the wheel without a package index")
    pytest.importorskip("aiohttp_cors", reason="the job server comes with ray[default]")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=head, stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    shutil.copy(ROOT / ".gitignore", tmp_path)  # Ray leaves ignored files out of an upload
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--no-deps", "--wheel-dir=dist", str(ROOT))
    run(sys.executable, "-m", "zipfile", "--extract", *map(str, tmp_path.glob("dist/*.whl")), "dist/unpacked")
    job = [sys.executable, "main.py", "--loader-role", "loader"]
    output = run(*RAY, "job", "submit", "--runtime-env=deploy/runtime-env.yaml", "--", *job)

    assert re.search(r"raykg \S+ in \S+/py_modules_files/", output)
    total = len(generated_graph().triples["train"])
    assert re.findall(r"epoch (\d): ([\d,]+) triples", output) == [("0", f"{total:,}"), ("1", f"{total:,}")]


class Driver:
    def __init__(self, process):
        self.process = process

    def await_training(self):
        """Gives its actor's process and its ring's name."""
        actor = psutil.Process(int(self.process.stdout.readline()))
        (ring,) = rings_mapped_by(self.process)
        assert ring in rings_mapped_by(actor)
        return actor, ring

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)


@pytest.fixture(scope="module")
def drivers(head, tmp_path_factory):
    """One for each ending. They start together, since each takes seconds to."""
    folder = tmp_path_factory.mktemp("pools")
    options = {"env": head, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:

        def start(role, pool):
            command = [sys.executable, "-m", "cluster.driver", role, str(folder / pool)]
            return Driver(stack.enter_context(running(command, **options)))

        owners = {name: start("own", name) for name in ("SIGINT", "SIGKILL", "raise", "close")}
        yield {**owners, "guest": start("borrow", "close")}


def is_freed(ring):
    """Whether no process on this machine maps the ring or has it open."""
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            files = [os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
            if ring in rings_mapped_by(process) or any(ring in file for file in files):
                return False
    return True


@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL", "raise"])
def test_nothing_remains_of_a_driver(drivers, ending):
    driver = drivers[ending]
    actor, ring = driver.await_training()
    assert not is_freed(ring)
    if ending == "raise":
        driver.tell("raise")
    else:
        driver.process.send_signal(signal.Signals[ending])
    assert driver.process.wait() != 0
    assert eventually(lambda: is_gone(actor) and is_freed(ring), 120)


def test_a_killed_guest_leaves_nothing_in_a_pool_and_its_owner_closes_the_rest(drivers):
    owner, guest = drivers["close"], drivers["guest"]
    (actor, owners_ring), (same_actor, guests_ring) = owner.await_training(), guest.await_training()
    assert same_actor == actor
    guest.process.kill()
    assert eventually(lambda: is_freed(guests_ring), 120)

    owner.tell("close")
    assert owner.process.stdout.readline() == "closed after 0 restarts\n"
    assert eventually(lambda: is_gone(actor) and is_freed(owners_ring), 120)
    assert owner.process.poll() is None


def test_loaders_that_outlive_their_ray_say_so_and_close_quietly(head):
    program = """
import pytest, ray, raykg
from cluster.streams import SAMPLER, SMALL_RING
ray.init()
running = raykg.Loader(SAMPLER, num_actors=1, **SMALL_RING)
unused, batches = raykg.Loader(SAMPLER, pool=running.pool), iter(running)
next(batches)
ray.shutdown()
ray.init()
assert running.stats()["ring_filled"] == 0
for use in (lambda: list(batches), lambda: list(unused), lambda: raykg.Loader(SAMPLER, pool=running.pool)):
    with pytest.raises(RuntimeError, match="Ray was shut down"):
        use()
unused.close()
running.close()
"""
    subprocess.run([sys.executable, "-c", program], env=head, check=True)


def test_a_handle_opens_only_in_its_own_ray(head, shared_pool, tmp_path):
    with raykg.Loader(SAMPLER, pool=shared_pool) as loader:
        handles = [pickle.dumps(loader), ray.cloudpickle.dumps(loader.for_rank(0, 2)), pickle.dumps(shared_pool)]
    program = """
import pickle, sys, pytest, ray
handles = pickle.load(sys.stdin.buffer)
for connect in (lambda: None, ray.init):
    connect()
    for handle in handles:
        with pytest.raises(RuntimeError, match="a Ray that this process is not connected to.*state_dict"):
            pickle.loads(handle)
"""
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(handles), env=head, check=True)
