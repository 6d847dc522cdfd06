"""Large arrays in shared memory are mapped again, where they can get huge pages."""

import gc
import mmap
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import eventually
from raykg.plain.rows import Pools
from raykg_actors.huge_pages import in_huge_pages
from raykg_actors.ring import anonymous_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

HUGE_PAGE, N = 2 << 20, 5_000_000


def shared_array(offset):
    file = anonymous_file("pages-under-test")
    os.ftruncate(file, offset + 4 * N)
    array = np.ndarray((N // 2, 2), np.int32, mmap.mmap(file, 0), offset)
    os.close(file)
    array.reshape(-1)[:] = np.arange(N)
    return array


@pytest.mark.parametrize("offset", [0, 64, HUGE_PAGE - 64, HUGE_PAGE + 4096])
def test_the_same_memory_gets_an_address_that_matches_its_place_in_the_file(offset):
    array = shared_array(offset)
    again = in_huge_pages(array)
    assert again is not array
    assert again.ctypes.data % HUGE_PAGE == offset % HUGE_PAGE
    assert not again.flags.writeable
    array[-1] = array[0] = -7
    np.testing.assert_array_equal(again, array)


def test_arrays_are_found_in_named_tuples_and_objects():
    array, small = shared_array(0), np.arange(3)
    pools, holder = in_huge_pages(Pools(small, array)), in_huge_pages(SimpleNamespace(row=array, name="a"))
    assert pools.starts is small
    assert pools.members is not array
    assert holder.row is not array
    assert (pools.members[-1, 1], holder.row[-1, 1], holder.name) == (N - 1, N - 1, "a")


def test_private_memory_and_files_on_disk_are_left_alone(tmp_path):
    private = np.zeros(N, np.int32)
    assert in_huge_pages(private) is private
    if not str(tmp_path).startswith("/dev/shm"):
        on_disk = np.asarray(np.memmap(tmp_path / "array", np.int32, "w+", shape=N))
        assert in_huge_pages(on_disk) is on_disk


def test_the_original_lasts_as_long_as_the_new_array_and_then_nothing_stays_mapped():
    array = shared_array(0)
    original, again = weakref.ref(array), in_huge_pages(array)[10:]
    del array
    gc.collect()
    assert original() is not None
    del again
    assert eventually(lambda: "pages-under-test" not in Path("/proc/self/maps").read_text())
