"""The partition actor, which keeps the workers of some shards open, and serves consumers in other processes."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import ray

from raykg_actors.hosts import Assignment, Rank, Run, Worker, fill
from raykg_actors.parcels import fetch
from raykg_actors.ring import AttachedRing, Patch, RingAddress, SlotLayout

_SWEEP_SECONDS = 1.0
# A consumer on another machine cannot be seen to die. One that was only idle this long just connects again.
_IDLE_SECONDS = 3600.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Consumer(NamedTuple):
    """What an actor must know of a consumer to write for it."""

    session: str
    rank: Rank
    slot: SlotLayout
    ring: RingAddress | None


class Greeting(NamedTuple):
    """An actor's answer to a consumer that connects."""

    shares_memory: bool
    node: str


class Host:
    """Keeps the partitions and the open workers of some shards."""

    def __init__(self) -> None:
        self._entries: dict[int, Any] = {}
        self.partitions: dict[int, Any] = {}
        # Consumers of one plan share its workers and their indexes, which go with the last of them.
        self._workers: weakref.WeakValueDictionary[tuple[str | None, int], Worker] = weakref.WeakValueDictionary()

    def open(self, assignment: Assignment, shards: Iterable[int]) -> list[Worker]:
        """The workers of these shards. They stay open for as long as anyone holds them."""
        return [self._workers.get((assignment.key, shard)) or self._open(assignment, shard) for shard in shards]

    def _open(self, assignment: Assignment, shard: int) -> Worker:
        entry, partition = assignment.partitions.get(shard), None
        if entry is not None:
            if self._entries.get(shard) != entry:
                self.partitions[shard], self._entries[shard] = fetch(entry), entry
            partition = self.partitions[shard]
        worker: Worker = fetch(assignment.workers[shard]).open(partition)
        self._workers[assignment.key, shard] = worker
        return worker


class _Session:
    """One consumer's connection."""

    def __init__(self, workers: list[Worker], consumer: Consumer) -> None:
        self.workers, self._consumer = workers, consumer
        self.ring = AttachedRing.attach(consumer.ring)
        # Only the pages that get written take any memory. They are kept, since faulting them in again is slow.
        self._scratch = np.empty(0 if self.ring else consumer.slot.nbytes, np.uint8)
        self._last_call = time.monotonic()

    def fill(self, slot: int, run: Run, skipped: Collection[str]) -> list[Patch]:
        self._last_call = time.monotonic()
        arrays = self._consumer.slot.carve(self.ring.slot(slot) if self.ring else self._scratch, run.n_steps)
        wanted = {name: array for name, array in arrays.items() if name not in skipped}
        out = fill(self.workers, wanted, run, self._consumer.rank)
        return [] if self.ring else out.patches()

    def is_abandoned(self) -> bool:
        return not self.ring.address.is_live() if self.ring else time.monotonic() - self._last_call > _IDLE_SECONDS


class PartitionActor:
    """Holds some shards' partitions and runs plans on them. It starts empty, so a restart needs no arguments."""

    def __init__(self) -> None:
        _keep_freed_memory(True)
        self.host = Host()
        self._sessions: dict[str, _Session] = {}
        self._deposits: dict[str, object] = {}
        threading.Thread(target=self._sweep, name="raykg-sweep", daemon=True).start()

    def connect(self, consumer: Consumer, assignment: Assignment, shards: tuple[int, ...]) -> Greeting:
        """Opens the workers of `shards` to serve a consumer."""
        _keep_freed_memory(False)  # nothing would reuse the temporary arrays with which an index is built
        try:
            workers = self.host.open(assignment, shards)
        finally:
            _keep_freed_memory(True)
        self._sessions[consumer.session] = session = _Session(workers, consumer)
        return Greeting(session.ring is not None, ray.get_runtime_context().get_node_id())

    def fill(self, name: str, runs: Mapping[int, Run], skipped: Collection[str]) -> dict[int, list[Patch]] | None:
        """Writes this actor's part of each slot's run, except the fields `skipped`, which another actor writes.

        It returns what the consumer must still copy into each slot, or None if the session `name` is not connected.
        """
        session, patches = self._sessions.get(name), {}
        for slot, run in runs.items():
            if session is None or (session.ring and not session.ring.has_token()):
                return None
            patches[slot] = session.fill(slot, run, skipped)
        return patches

    def rehearse(self, consumer: Consumer, assignment: Assignment, run: Run) -> None:
        """Makes a run for nobody, so that the imports and the kernels that it takes are loaded."""
        self.connect(consumer, assignment, tuple(assignment.workers))
        self._sessions.pop(consumer.session).fill(0, run, ())

    def disconnect(self, name: str) -> None:
        """Forgets the session `name`, and lets go of its ring and its workers."""
        self._sessions.pop(name, None)

    def deposit(self, key: str, value: object) -> None:
        """Keeps a value for a process that has not joined Ray yet."""
        self._deposits[key] = value

    def withdraw(self, key: str) -> object:
        """Gives that value, once."""
        return self._deposits.pop(key)

    def _sweep(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            for name in [name for name, session in self._sessions.copy().items() if session.is_abandoned()]:
                self.disconnect(name)


def _keep_freed_memory(keeps: bool) -> None:
    """Says whether one call's temporary arrays use the last call's pages. Only glibc has these settings.

    By default it hands them back to the kernel in between, and faulting them in again can take a third of an actor's
    time.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, (32 if keeps else 1) << 20)  # glibc allows no larger array on the heap
        mallopt(_M_TRIM_THRESHOLD, (128 if keeps else 1) << 20)
