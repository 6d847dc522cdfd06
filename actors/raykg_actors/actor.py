"""The partition actor: a host that serves consumers in other processes."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import ray

from raykg_actors.heap import keep_freed_memory, returning_freed_memory
from raykg_actors.parcels import fetch
from raykg_actors.plans import Assignment, Host, Rank, Run, Worker, fill
from raykg_actors.ring import AttachedRing, RingAddress
from raykg_actors.slots import Patch, SlotLayout

_SWEEP_SECONDS = 1.0
# A consumer on another machine cannot be seen to die. One that was only idle this long just connects again.
_IDLE_SECONDS = 3600.0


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
        keep_freed_memory()
        self.host = Host(fetch)
        self._sessions: dict[str, _Session] = {}
        self._deposits: dict[str, object] = {}
        threading.Thread(target=self._sweep, name="raykg-sweep", daemon=True).start()

    def connect(self, consumer: Consumer, assignment: Assignment, shards: tuple[int, ...]) -> Greeting:
        """Opens the workers of `shards` to serve a consumer."""
        with returning_freed_memory():
            workers = self.host.open(assignment, shards)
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
