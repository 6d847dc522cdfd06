"""The memory of a table on the host: its rows and their optimizer's state, in huge pages or in a mapped file."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from raykg.kernels.kernel import Array
from raykg.kernels.table_rows import all_below, find_threads, gather_rows, request_pages, update_rows

TORCH_THREADS = find_threads(torch._C.__file__)  # noqa: SLF001
BLOCK_BYTES = 1 << 20

_VALUES_IN_A_STREAM = 1 << 20  # The first rows depend on it.
_HUGE_PAGE = 2 << 20
_BLOCKS_AHEAD, _REQUEST_BYTES = 8, 128 << 10  # Linux may cut a longer request short.
_MOST_FREE_BUFFERS, _FEWEST_BYTES_REUSED, _MOST_BYTES_REUSED = 4, 64 << 10, 256 << 20


class HostRows:
    """Zeroed arrays that are read and updated by id. With `path`, they are a new file.

    Attributes:
        weight: float32 [entity, dim].
        sums: float32 [entity, width]: the optimizer's state.
        whole: The same memory as `weight`, for reading from end to end. A file is mapped twice for this, since the
            system must not read ahead of scattered rows: it would load, and later write back, long runs for each.
    """

    def __init__(self, n_entity: int, dim: int, width: int, path: str | os.PathLike[str] | None) -> None:
        n_weights, n_sums = n_entity * dim, n_entity * width
        if path is None:
            self._memory = in_order = _new_memory(4 * (n_weights + n_sums))
        else:
            self._memory, in_order = _new_file(4 * (n_weights + n_sums), os.path.abspath(path))
        self._may_request_pages, self._disk_reads = path is not None and hasattr(mmap, "MADV_WILLNEED"), -1
        if self._may_request_pages:
            self._memory.madvise(mmap.MADV_RANDOM)
        values = np.frombuffer(self._memory, np.float32, n_weights + n_sums)
        self.weight, self.sums = values[:n_weights].reshape(n_entity, dim), values[n_weights:].reshape(n_entity, width)
        self.whole = np.frombuffer(in_order, np.float32, n_weights).reshape(n_entity, dim)

    def blocks(self, array: Array) -> Iterator[Array]:
        """Views of all the bytes of `weight` or `sums`, or of their first rows, in turn. A file is read ahead."""
        flat = array.reshape(-1).view(np.uint8)
        start = (array.ctypes.data - self.weight.ctypes.data) // mmap.PAGESIZE * mmap.PAGESIZE
        requests = iter(range(start, len(self._memory), _REQUEST_BYTES) if self._may_request_pages else ())
        for first in range(0, len(flat), BLOCK_BYTES):
            for offset in itertools.islice(requests, (1 if first else _BLOCKS_AHEAD) * BLOCK_BYTES // _REQUEST_BYTES):
                self._memory.madvise(mmap.MADV_WILLNEED, offset, _REQUEST_BYTES)
            yield flat[first : first + BLOCK_BYTES]

    def draw_normal(self, std: float, seed: int) -> None:
        """Fills `weight`. Each run of rows has a stream of its own, so that any number of threads give the same."""
        n_rows = max(_VALUES_IN_A_STREAM // self.weight.shape[1], 1)

        def fill(first: int) -> None:
            rows = self.weight[first : first + n_rows]
            np.random.default_rng([seed, first]).standard_normal(dtype=np.float32, out=rows)
            rows *= np.float32(std)

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(fill, range(0, len(self.weight), n_rows)))

    def gather(self, ids: Array, out: Array, threads: int) -> None:
        """Copies the rows of int64 `ids` [id] to contiguous `out` [id, dim]. An unknown id is a ValueError."""
        if not all_below(ids, len(self.weight)):
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise ValueError(f"there is no entity {outside}: the table's ids run from 0 to {len(self.weight) - 1}")
        gather_rows(threads, self.weight, ids, out)

    def request(self, ids: Array) -> None:
        """Starts to read those rows and their sums that are only on disk. It passes over ids outside the table."""
        if self._may_request_pages and self._has_read_from_disk() and all_below(ids, len(self.weight)):
            for array in (self.weight, self.sums) if self.sums.size else (self.weight,):
                request_pages(array, ids)

    def _has_read_from_disk(self) -> bool:
        """Whether this process has since the last call. If not, a request for each row would only cost time."""
        import resource  # Windows has none

        usage, before = resource.getrusage(resource.RUSAGE_SELF), self._disk_reads
        self._disk_reads = usage.ru_inblock + usage.ru_majflt
        return self._disk_reads != before

    def update(self, ids: Array, gradients: list[torch.Tensor], optimizer: int, lr: float) -> None:
        """Takes one step. The contiguous float32 `gradients` have a row for each of the checked `ids`, in turn."""
        parts = np.array([(each.data_ptr(), each.numel() // self.weight.shape[1]) for each in gradients], np.int64)
        update_rows(TORCH_THREADS, self.weight, self.sums, ids, parts, optimizer, lr)


class Buffers:
    """Lends arrays for rows, and reuses the memory of those that nobody holds any more. Any thread may use it.

    New memory for each batch would spend more time on page faults than the gather takes.
    """

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=_MOST_FREE_BUFFERS)

    def lend(self, *shape: int) -> Array:
        """A float32 array of that shape, with any values."""
        size = math.prod(shape)
        if not _FEWEST_BYTES_REUSED <= 4 * size <= _MOST_BYTES_REUSED:
            return np.empty(shape, np.float32)
        memory = self._take(4 * size)
        lent = np.frombuffer(memory, np.float32, size)  # Every view of it holds it, and so does a view's tensor.
        weakref.finalize(lent, self._free.append, memory).atexit = False
        return lent.reshape(shape)

    def _take(self, n_bytes: int) -> mmap.mmap:
        with contextlib.suppress(IndexError):  # Another thread has taken the last one.
            for _ in range(len(self._free)):
                memory = self._free.pop()  # The latest is the likeliest to be in a cache.
                if n_bytes <= len(memory) <= 4 * n_bytes:
                    return memory
                self._free.appendleft(memory)
        return _new_memory(n_bytes + n_bytes // 8)  # The next batch may have a few more ids.


def _new_memory(n_bytes: int) -> mmap.mmap:
    """Zeros that start on a page, so that a row spans no more cache lines than it must, and in huge pages if large."""
    size = n_bytes if n_bytes < _HUGE_PAGE // 2 else -(-n_bytes // _HUGE_PAGE) * _HUGE_PAGE
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and it may be built without.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _new_file(n_bytes: int, path: str) -> tuple[mmap.mmap, mmap.mmap]:
    """Two maps of a new file of zeros, which is removed when this process exits."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path):
        raise FileExistsError(
            f"path must be a new file, but {path!r} exists. It is only working space: remove one that a killed run "
            "left, and call load to go on from a save"
        )
    with open(path, "x+b") as file:
        try:
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, n_bytes)
            file.truncate(n_bytes)
            maps = mmap.mmap(file.fileno(), 0), mmap.mmap(file.fileno(), 0)
        except OSError as error:
            os.remove(path)
            raise OSError(error.errno, f"cannot map {n_bytes:,} bytes at {path!r}: {error.strerror}") from error
        atexit.register(_remove_own_file, path, os.fstat(file.fileno()), os.getpid())
    return maps


def _remove_own_file(path: str, made: os.stat_result, process: int) -> None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if os.getpid() == process and os.path.samestat(found, made) and found.st_size == made.st_size:
            os.remove(path)
