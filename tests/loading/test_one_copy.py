"""Processes of one machine that open the same store map one copy of its triples and indexes."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

import raykg
from forking import in_forked_child
from helpers import assert_same_steps, eventually, is_gone, kill, one_epoch, process_of, shared_files
from raykg_actors.shared_values import SharedValue
from whole_graphs import loader, skewed_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has anonymous files")

FORK = multiprocessing.get_context("fork")
STORES = Path(__file__).parents[1] / "store"
SETTINGS = {"negatives": 3, "filter": "all", "neighbors": [2]}


@pytest.fixture(autouse=True)
def shares_small_stores(monkeypatch):
    monkeypatch.setattr("raykg.plain.loaders.FEWEST_TO_SHARE", 0)
    gc.collect()


def logged_range(log, is_slow):
    """Only the first to be called is slow."""
    with log.open("a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(600 if is_slow and len(builders(log)) == 1 else 0.2)
    return {"numbers": np.arange(1000), "none": np.zeros((0, 3)), "strided": np.eye(3)[:, 1]}


def builders(log):
    return list(map(int, log.read_text().split())) if log.exists() else []


@pytest.fixture
def holder():
    """Starts a process that gets a value and keeps it."""

    def hold(make):
        kept = make()  # noqa: F841
        time.sleep(600)

    def start(make):
        started.append(FORK.Process(target=hold, args=(make,)))
        started[-1].start()
        return started[-1]

    started = []
    yield start
    for process in started:
        end(process)


def end(process):
    process.kill()
    process.join()


def test_a_value_is_built_once_survives_any_holder_and_goes_with_the_last(tmp_path, holder):
    def get():
        return SharedValue(logged_range, tmp_path / "log", False, scope="test").get()

    before, racing = shared_files(), [holder(get) for _ in range(3)]
    assert eventually(lambda: all(shared_files(each.pid) - before for each in racing))
    (builder,) = builders(tmp_path / "log")
    end(next(each for each in racing if each.pid == builder))
    value = get()
    assert {frozenset(shared_files(each.pid)) for each in racing if each.is_alive()} == {frozenset(shared_files())}
    for each in racing:
        end(each)
    assert builders(tmp_path / "log") == [builder]
    assert [each.tolist() for each in value.values()] == [list(range(1000)), [], [0, 1, 0]]
    assert not value["numbers"].flags.writeable
    del value
    assert shared_files() == before
    get()
    assert builders(tmp_path / "log") == [builder, os.getpid()]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_nobody_waits_for_a_builder_that_was_killed_or_paused(tmp_path, holder, fate):
    get = SharedValue(logged_range, tmp_path / "log", True, scope="test").get
    first = holder(get)
    assert eventually(lambda: builders(tmp_path / "log"))
    second = holder(get)
    time.sleep(0.3)
    assert builders(tmp_path / "log") == [first.pid]
    os.kill(first.pid, fate)
    assert in_forked_child(lambda: int(get()["numbers"].sum())) == 499_500
    assert builders(tmp_path / "log")[0] == first.pid
    assert eventually(lambda: shared_files(second.pid) - shared_files())


def test_a_process_that_was_delayed_after_reading_the_clock_builds_no_second_copy(tmp_path, holder):
    def get_late():
        time.monotonic_ns = lambda: 0
        return get()

    get = SharedValue(logged_range, tmp_path / "log", True, scope="test").get
    first = holder(get)
    assert eventually(lambda: builders(tmp_path / "log"))
    late = holder(get_late)
    time.sleep(0.5)
    assert builders(tmp_path / "log") == [first.pid]
    end(first)
    assert eventually(lambda: builders(tmp_path / "log") == [first.pid, late.pid])


def test_a_half_written_copy_is_never_taken_even_if_a_child_of_its_killed_builder_has_it_open(tmp_path, holder):
    def fork_and_die(file, data, offset):
        if real_write(file, data, offset) and (child := os.fork()):
            (tmp_path / "child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
        os._exit(0)

    def get_and_die():
        os.pwrite = fork_and_die
        get()

    get, real_write = SharedValue(logged_range, tmp_path / "log", False, scope="test").get, os.pwrite
    first = holder(get_and_die)
    assert eventually(lambda: not first.is_alive())
    try:
        assert get()["numbers"].tolist() == list(range(1000))
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_a_build_that_fails_raises_and_leaves_nothing_open():
    n_open = len(os.listdir("/proc/self/fd"))
    for _ in range(2):
        with pytest.raises(ValueError, match="negative"):
            SharedValue(np.zeros, -1, scope="test").get()
    assert len(os.listdir("/proc/self/fd")) <= n_open


def read_only_range(n):
    return np.broadcast_to(np.arange(n), n)


def test_a_value_is_not_held_twice_on_its_way_into_shared_memory(monkeypatch):
    def write(file, data, offset):
        held.append(tracemalloc.get_traced_memory()[0] + os.fstat(file).st_blocks * 512)
        return real_write(file, data, offset)

    held, real_write = [], os.pwrite
    monkeypatch.setattr("raykg_actors.shared_values._BYTES_AT_A_TIME", 1 << 20)
    monkeypatch.setattr(os, "pwrite", write)
    tracemalloc.start()
    try:
        value = SharedValue(read_only_range, 4_000_001, scope="test").get()
    finally:
        tracemalloc.stop()
    assert value.nbytes < max(held) < 1.2 * value.nbytes
    assert (value == np.arange(4_000_001)).all()


def test_an_array_that_is_used_elsewhere_is_left_whole():
    kept = np.arange(5000)
    assert SharedValue(np.asarray, kept, scope="test").get().tolist() == kept.tolist() == list(range(5000))


def test_ranks_share_a_store_and_another_store_in_its_place_is_not_mistaken_for_it(tmp_path, holder):
    def rank(number):
        made = loader(tmp_path / "store", rank=number, world_size=2, **SETTINGS)
        return made, one_epoch(made)

    def rows(made):
        return {row for step in one_epoch(made) for row in zip(step["head"], step["relation"], step["tail"])}

    shutil.copytree(STORES / "version-1", tmp_path / "store")
    before, first = shared_files(), rank(0)
    own = shared_files() - before
    other = holder(lambda: None)  # it inherits the first rank's maps
    del first
    gc.collect()
    assert shared_files() == before
    second = rank(1)
    assert shared_files() - before <= own == shared_files(other.pid) - before
    assert len(shared_files() - before) >= 3  # the triples, the filter's index and the edges
    end(other)
    second[0].set_epoch(0)
    assert_same_steps(one_epoch(second[0]), second[1])

    shutil.rmtree(tmp_path / "store")
    shutil.copytree(STORES / "version-2", tmp_path / "store")
    expected = raykg.open_store(tmp_path / "store").read_triples("train")
    assert rows(loader(tmp_path / "store")) == set(map(tuple, expected.tolist()))


def test_loaders_with_other_filters_and_edges_do_not_get_each_others_indexes():
    store = raykg.open_store(STORES / "version-1")
    triples = {split: store.read_triples(split) for split in store.splits}
    graph, kept = raykg.KGDataset(store.n_entity, store.n_relation_type, triples), []
    for split in triples:
        for known in [*triples, "all"]:
            for corrupt in ("head", "tail", "both"):
                settings = {"negatives": 30, "filter": known, "corrupt": corrupt, "neighbors": [2]}
                settings["neighbor_split"] = list(triples) if known == "all" else known
                kept.append(loader(store, split, **settings))
                assert_same_steps(one_epoch(kept[-1]), one_epoch(loader(graph, split, **settings)))


@pytest.mark.slow
def test_actors_map_their_ranks_copy_and_find_it_again_after_a_kill(cluster, tmp_path):
    graph = skewed_graph()
    store, before = raykg.prepare(graph, tmp_path / "store", 2), shared_files()
    with raykg.TripleLoader(store, batch_size=16, num_actors=1, buffer_size=1, **SETTINGS) as served:
        reference = loader(graph, **SETTINGS)
        for _ in range(2):
            assert_same_steps(one_epoch(served), one_epoch(reference))
            assert set() < shared_files(process_of(served.pool.actors[0]).pid) <= shared_files() - before
            kill(served.pool.actors[0])


KILLED_RANK = """
import concurrent.futures, sys, psutil, raykg
with concurrent.futures.ThreadPoolExecutor() as thread:
    loader = thread.submit(raykg.TripleLoader, raykg.generated_graph(), batch_size=1 << 20, num_actors=1).result()
next(iter(loader))
print(*(each.pid for each in psutil.Process().children(recursive=True)), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.ray
def test_the_ray_of_a_rank_outlives_the_thread_that_started_it_and_ends_when_the_rank_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED_RANK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        started = [psutil.Process(int(pid)) for pid in rank.stdout.readline().split()]
        assert len(started) > 4
        rank.kill()
    assert eventually(lambda: all(map(is_gone, started)), 20), [each for each in started if not is_gone(each)]


@pytest.mark.slow
@pytest.mark.ray
def test_ranks_under_torchrun_hold_one_copy_and_no_ray_outlives_them():
    command = [sys.executable, "-m", "benchmarks.ranks", "--millions", "4", "--ranks", "2"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
