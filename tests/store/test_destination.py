"""Two preparations and one folder. Object storage has its cases in test_object_storage.py."""

import contextlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forking import in_forked_child
from helpers import eventually
from raykg import folders
from raykg.folders import Folder
from raykg.store.prepare import new_data_folder


@pytest.fixture
def folder(tmp_path):
    return Folder.at(tmp_path)


@contextlib.contextmanager
def rival_process(folder):
    context = multiprocessing.get_context("fork")
    has_claimed = context.Event()

    def work():
        with new_data_folder(folder):
            has_claimed.set()
            signal.pause()

    rival = context.Process(target=work)
    rival.start()
    try:
        assert has_claimed.wait(60)
        yield rival
    finally:
        rival.kill()
        rival.join()


def claim_in(tmp_path):
    (claim,) = tmp_path.glob("data-*/running-*")
    return claim


def test_a_process_here_keeps_its_folder_however_long_it_is_paused_and_loses_it_when_killed(folder, tmp_path):
    with rival_process(folder) as rival:
        os.kill(rival.pid, signal.SIGSTOP)
        claim = claim_in(tmp_path)
        os.utime(claim, (0, 0))
        with pytest.raises(FileExistsError, match=f"process {rival.pid} on this machine"), new_data_folder(folder):
            pass
        assert list(tmp_path.iterdir()) == [claim.parent]
        claim.touch()
        rival.kill()
        os.waitid(os.P_PID, rival.pid, os.WEXITED | os.WNOWAIT)  # dead, though not yet reaped
        with new_data_folder(folder) as draft:
            assert os.listdir(tmp_path) == [draft.name]


def test_a_process_elsewhere_keeps_its_folder_until_its_claim_is_old(folder, tmp_path):
    claim = tmp_path / f"data-{'0' * 16}/running-{'f' * 16}-1-1"
    claim.parent.mkdir()
    claim.touch()
    with pytest.raises(FileExistsError, match=r"try again in 1\d\d s, or remove '.*data-0+'"), new_data_folder(folder):
        pass
    assert list(tmp_path.iterdir()) == [claim.parent]
    os.utime(claim, (0, claim.stat().st_mtime - 121))
    with new_data_folder(folder) as draft:
        assert os.listdir(tmp_path) == [draft.name]


def test_a_claim_is_renewed_and_its_loss_is_noticed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_RENEWAL_SECONDS", 0.01)
    with new_data_folder(folder) as draft:
        claim = claim_in(tmp_path)
        os.utime(claim, (0, 0))
        assert eventually(lambda: claim.stat().st_mtime > 0)
        monkeypatch.setattr(folders.Draft, "_write_claim", lambda _: None)
        draft.files.remove()
        with pytest.raises(RuntimeError, match="was removed while it was being written"):
            draft.check_held()


def test_of_several_that_start_together_exactly_one_goes_on(folder):
    start, end = threading.Barrier(4), threading.Barrier(4)

    def attempt(_):
        start.wait()
        try:
            with new_data_folder(folder) as draft:
                end.wait(60)
                return list(folder.sizes()) == [draft.name]
        except FileExistsError:
            end.wait(60)
            return False

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(attempt, range(4))) == [False, False, False, True]


def test_a_forked_child_that_fails_leaves_its_parents_folder(folder):
    block = new_data_folder(folder)
    with block as draft:
        assert in_forked_child(lambda: block.__exit__(SystemExit, SystemExit(), None)) is False
        assert list(folder.sizes()) == [draft.name]


def test_a_store_that_is_published_during_the_look_is_left_alone(folder, tmp_path, monkeypatch):
    claim = tmp_path / f"data-{'0' * 16}/running-{'f' * 16}-1-1"
    claim.parent.mkdir()
    claim.touch()
    rival_in = folders.Draft._rival_in

    def publish_first(*arguments):
        (tmp_path / "manifest.json").write_text("{}")
        claim.unlink()
        return rival_in(*arguments)

    monkeypatch.setattr(folders.Draft, "_rival_in", publish_first)
    with pytest.raises(FileExistsError, match="holds a store already"), new_data_folder(folder):
        pass
    assert list(tmp_path.glob("data-*")) == [claim.parent]
