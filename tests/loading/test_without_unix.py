"""Batches are made with only the calls that Windows has too."""

import ctypes
import mmap
import os
import sys
import types

import pytest

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rigid_sampler
from raykg_actors import actor, ring

SAMPLER = rigid_sampler(partitioned())


class PlainMap(mmap.mmap):
    def __new__(cls, fileno, length, *, access=mmap.ACCESS_DEFAULT):
        return super().__new__(cls, fileno, length, access=access)

    def madvise(self, *arguments):
        raise AttributeError("madvise")


@pytest.fixture
def like_windows(monkeypatch):
    def load_library(name, *arguments, **options):
        if name is None:
            raise TypeError("expected str, not NoneType")
        return real_load(name, *arguments, **options)

    real_load, portable = ctypes.CDLL, [name for name in dir(mmap) if name.startswith(("ACCESS_", "PAGESIZE"))]
    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setattr(ring, "mmap", types.SimpleNamespace(mmap=PlainMap, **{n: getattr(mmap, n) for n in portable}))
    for module in (ring, actor):
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(**{**vars(sys), "platform": "win32"}))
    for name in ("memfd_create", "fork", "register_at_fork", "sched_getaffinity", "getuid", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)


def test_batches_are_the_same_and_outlive_their_loader(either_way, request):
    expected = one_epoch(in_process(SAMPLER))
    request.getfixturevalue("like_windows")
    with raykg.Loader(SAMPLER, **either_way) as loader:
        held = list(loader)
        assert set(loader.stats()["transports"].values()) == ({"object store"} if "pool" in either_way else set())
    assert_same_steps(held, expected)


def test_an_actor_sets_up_its_heap_without_the_c_library(like_windows):
    actor._keep_freed_memory(True)
    assert ring.AttachedRing.attach(ring.Ring(1, 8, shared=True).address) is None
