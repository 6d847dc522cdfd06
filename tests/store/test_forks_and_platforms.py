"""Stores in forked children, in placement groups, and without the calls that only Unix has."""

import errno
import os
import stat

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raykg
from forking import in_forked_child
from raykg.store import tasks
from stores import N_SHARD, SEED, assert_holds, write_rows

TRIPLES = [[0, 0, 1], [1, 0, 2], [2, 1, 3]]


def test_a_forked_child_uses_a_store_and_its_parents_ray_goes_on(store):
    def weights():
        return raykg.degree_weights(store.triples("train"))

    expected = weights()
    np.testing.assert_array_equal(in_forked_child(weights), expected)
    np.testing.assert_array_equal(weights(), expected)


@pytest.mark.usefixtures("cluster", "small_tasks")
def test_a_forked_child_prepares_the_same_store_by_itself(dataset, tmp_path):
    file = write_rows(tmp_path / "g.tsv", [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in dataset.triples["train"]])
    for name, source, expected in [("ids", dataset, dataset), ("labels", file, raykg.KGDataset.read(file))]:
        store = in_forked_child(lambda: raykg.prepare(source, tmp_path / name, N_SHARD, seed=SEED))  # noqa: B023
        assert_holds(store, expected)
    assert os.getpid() not in tasks.map_in_tasks(lambda _: os.getpid(), range(2))


@pytest.mark.slow
def test_in_a_placement_group_that_holds_every_cpu_and_captures_its_tasks(cluster, tmp_path):
    @ray.remote(num_cpus=2)
    class Trial:
        def run(self, out):
            store = raykg.prepare(np.array(TRIPLES), out, 2)
            return store.splits["train"], len(raykg.degree_weights(store.triples("train")))

    group = ray.util.placement_group([{"CPU": 2}])
    try:
        inside = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
        trial = Trial.options(scheduling_strategy=inside).remote()
        assert ray.get(trial.run.remote(tmp_path), timeout=200) == (3, 4)
    finally:
        ray.util.remove_placement_group(group)


@pytest.fixture
def like_windows(monkeypatch):
    """No folder can be opened, no read-only file synced, and there is no /proc. Gives the files that were synced."""
    fcntl = pytest.importorskip("fcntl")
    real_open, synced = os.open, []

    def open_file(path, *arguments, **options):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(os.fstat(descriptor).st_ino)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_file)
        patch.setattr(os, "fsync", fsync)
        for name in ("O_DIRECTORY", "fdatasync", "fork", "getuid", "uname"):
            patch.delattr(os, name, raising=False)
        patch.setattr("raykg.folders._machine", lambda: "unknown")
        patch.setattr("raykg_actors.forks.ray_is_usable", lambda: False)  # so that every write happens in this process
        yield synced


def test_stores_and_shardings_are_saved_without_unix(cluster, dataset, tmp_path, like_windows):
    store = raykg.prepare(dataset, tmp_path / "store", N_SHARD, seed=SEED)
    store.sharding.save(tmp_path / "sharding.npz")
    assert_holds(store, dataset)
    assert raykg.Sharding.load(tmp_path / "sharding.npz").n_entity == dataset.n_entity
    assert {path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file()} <= set(like_windows)


def test_a_folder_that_fails_to_sync_is_an_error(cluster, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"cannot write .*Input/output error"):
        raykg.prepare(np.array(TRIPLES), tmp_path, 1)
