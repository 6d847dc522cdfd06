"""One consumer's settings, and the size of the ring that follows from them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykg.batches.plan import ConsumerCode, Plan
from raykg.batches.stage import Field, Layout
from raykg.loading.state import Position
from raykg_actors.plans import Rank
from raykg_actors.ring import in_whole_pages
from raykg_actors.slots import SlotLayout

# An actor call costs 0.5 to 3 ms of CPU. So it fills up to a quarter of the ring, and this much of each slot.
_BYTES_PER_ACTOR = 20 << 20
_BYTES_IN_PROCESS = 1 << 20  # enough to hide Python, and still in the cache when the consumer reads it
DEFAULT_BYTES = 1 << 30
_SHARE_OF_A_CONTAINER = 8  # it also holds the model, Ray's object store, the actors and any other loader
_STEPS_OF_USER_CODE = 8  # it runs in the consumer, which should not stall for long


@dataclass(frozen=True)
class Feed:
    """The part of a plan that a consumer needs, with the consumer's own settings. It holds no data."""

    layout: Layout
    made: Mapping[str, Field]
    shown: Mapping[str, Field]
    needs_every_shard: bool
    user_code: ConsumerCode | None
    rank: Rank
    buffer_size: int
    buffer_bytes: int | None
    """None for the default, which depends on the memory of the process that iterates."""
    shuffle: bool = True
    merges_axes: bool = False
    """Whether the first two axes of each field are handed out as one."""
    timeout: float = 0.0
    filler_first: bool = False
    """As for a `Run`."""

    @classmethod
    def of(cls, plan: Plan, rank: Rank, **settings: Any) -> Feed:
        """Raises a ValueError if one step does not fit in `buffer_bytes`."""
        feed = cls(plan.layout, plan.fields, plan.shown, plan.needs_every_shard, plan.user_code, rank, **settings)
        most = feed.buffer_bytes or DEFAULT_BYTES
        if feed.step_bytes > most:
            raise ValueError(
                f"one step takes {feed.step_bytes:,} bytes, more than buffer_bytes={most:,}. "
                f"{plan.advice()}, or raise buffer_bytes"
            )
        return feed

    def for_plan(self, plan: Plan) -> Feed:
        """The same consumer's feed for another plan."""
        names = "buffer_size", "buffer_bytes", "shuffle", "merges_axes", "timeout", "filler_first"
        return self.of(plan, self.rank, **{name: getattr(self, name) for name in names})

    @property
    def shards(self) -> range:
        """The shards whose batches this consumer gets."""
        return self.layout.shards(self.rank)

    @property
    def writers(self) -> range:
        """The shards whose workers write this consumer's batches."""
        return range(self.layout.n_shard) if self.needs_every_shard else self.shards

    def steps(self, first: int = 0) -> range:
        """This consumer's positions in an epoch, from `first` on."""
        return self.layout.steps(first, self.rank)

    def after(self, position: Position, n_steps: int) -> Position:
        """The position `n_steps` later or, if the epoch ends by then, the start of the next."""
        left = self.steps(position.step)[n_steps:]
        return Position(position.epoch, left[0]) if left else Position(position.epoch + 1, 0)

    def may_prefetch(self, position: Position, running_epoch: int) -> bool:
        """A user's code may read things that the user changes between epochs, so it is not run ahead of its epoch."""
        return self.user_code is None or position.epoch == running_epoch

    def lay_out_ring(self, n_actors: int) -> tuple[SlotLayout, int]:
        """A slot, and how many there are."""
        room = self.buffer_bytes or self._default_bytes()
        wanted = min(n_actors * _BYTES_PER_ACTOR or _BYTES_IN_PROCESS, room // self.buffer_size)
        most = _STEPS_OF_USER_CODE if self.user_code else len(self.steps())
        steps = min(wanted // (self.step_bytes + self._user_bytes), most)
        slot = SlotLayout(self.layout.arrays(self.made, self.rank), max(steps, 1))
        slot_bytes = in_whole_pages(slot.nbytes) + slot.capacity * self._user_bytes
        return slot, min(self.buffer_size, room // slot_bytes or 1)

    def _default_bytes(self) -> int:
        """All ranks are taken to share this container, unless their launcher says how many do."""
        limit, n_ranks = memory_limit(), int(os.environ.get("LOCAL_WORLD_SIZE") or self.rank.world_size)
        return DEFAULT_BYTES if limit is None else min(limit // (_SHARE_OF_A_CONTAINER * n_ranks), DEFAULT_BYTES)

    @property
    def _user_bytes(self) -> int:
        """What a user's code returns is for all shards, and is held until the step has been made."""
        return self.user_code.step_bytes if self.user_code else 0

    @property
    def step_bytes(self) -> int:
        """The room that one step takes in the ring."""
        return SlotLayout(self.layout.arrays(self.made, self.rank), 1).nbytes


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit, in bytes, of this process's cgroup and of those above it. None if there is none."""
    limits = (_read(file).strip() for file in _limit_files(root))
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    """A container may have its own group mounted as the top one, and then only the last of a group's files exists."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        folders = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        yield from (root / "sys/fs/cgroup" / folder / "memory.max" for folder in folders if not controllers)  # v2
        if "memory" in controllers.split(","):  # v1
            yield from (root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes" for folder in folders)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
