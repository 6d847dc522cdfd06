"""The partition actor."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Dict, NamedTuple

import numpy as np
import ray

from raykg_actors.heap import keep_freed_memory, returning_freed_memory
from raykg_actors.plans import Plan, Run, Worker, loaded
from raykg_actors.ring import AttachedRing, RingAddress
from raykg_actors.slots import Output, Piece, SlotLayout

_SWEEP_SECONDS = 1.0
# A consumer on another machine cannot be seen to die. One that was only idle this long just connects again.
_IDLE_SECONDS = 3600.0


class Assignment(NamedTuple):
    """A plan, and references to the data that it needs on one actor."""

    key: str
    plan: Plan
    partitions: Mapping[int, Any]
    tables: Mapping[str, Any]
    extras: Mapping[int, Any]


class _Workers(Dict[int, Worker]):
    """By shard. Unlike a plain dict, it can be referenced weakly."""


@dataclass
class _Session:
    """One consumer's connection."""

    workers: _Workers
    writers: list[int]
    shards: range
    layout: SlotLayout
    ring: AttachedRing | None
    last_call: float = field(default_factory=time.monotonic)

    def fill(self, slot: int, run: Run) -> list[Piece]:
        # Without the ring, only the pages of the scratch slot that get written take any memory.
        memory = self.ring.slot(slot) if self.ring else np.empty(self.layout.nbytes, np.uint8)
        out = Output(self.layout.carve(memory, run.n_steps))
        for shard in self.writers:
            self.workers[shard].fill(out, run, self.shards)
        return [] if self.ring else out.pieces()

    def is_abandoned(self) -> bool:
        return not self.ring.address.is_live() if self.ring else time.monotonic() - self.last_call > _IDLE_SECONDS


class PartitionActor:
    """Holds some shards' partitions and runs plans on them. It starts empty, so a restart needs no arguments."""

    def __init__(self) -> None:
        keep_freed_memory()
        self._partitions: dict[int, Any] = {}
        # Consumers of one plan share its workers and their indexes, which go with the last of them.
        self._plans: weakref.WeakValueDictionary[str, _Workers] = weakref.WeakValueDictionary()
        self._sessions: dict[str, _Session] = {}
        threading.Thread(target=self._sweep, name="raykg-sweep", daemon=True).start()

    def connect(
        self,
        session: str,
        assignment: Assignment,
        writers: list[int],
        shards: range,
        layout: SlotLayout,
        address: RingAddress | None,
    ) -> bool:
        """Prepares the workers of `writers` to serve a consumer of `shards`. True if they can write into its ring."""
        workers = self._plans.setdefault(assignment.key, _Workers())
        for shard in writers:
            if shard not in workers:
                workers[shard] = self._new_worker(assignment, shard)
        ring = AttachedRing.attach(address)
        self._sessions[session] = _Session(workers, writers, shards, layout, ring)
        return ring is not None

    def fill(self, session: str, runs: Mapping[int, Run]) -> dict[int, list[Piece]] | None:
        """Writes this actor's share of each slot's run, and returns what the consumer must still copy into the slot.

        None means that the consumer is not connected.
        """
        state = self._sessions.get(session)
        if state is None or (state.ring and not state.ring.has_token()):
            return None
        state.last_call = time.monotonic()
        return {slot: state.fill(slot, run) for slot, run in runs.items()}

    def disconnect(self, session: str) -> None:
        self._sessions.pop(session, None)

    @returning_freed_memory()
    def _new_worker(self, assignment: Assignment, shard: int) -> Worker:
        if shard not in self._partitions:
            self._partitions[shard] = loaded(ray.get(assignment.partitions[shard]))
        tables = {name: loaded(ray.get(table)) for name, table in assignment.tables.items()}
        return assignment.plan.worker(shard, self._partitions[shard], tables, loaded(ray.get(assignment.extras[shard])))

    def _sweep(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            for session in [name for name, state in self._sessions.copy().items() if state.is_abandoned()]:
                self.disconnect(session)
