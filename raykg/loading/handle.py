"""A loader's handle: its settings, its plan's place on the hosts, and the size of the ring that follows from them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykg.batches.plan import ConsumerCode, Plan, steps_at_a_time
from raykg.batches.stage import Field, Layout
from raykg.loading.state import Position
from raykg_actors.hosts import Assignment, Rank
from raykg_actors.ring import SlotLayout, in_whole_pages

if TYPE_CHECKING:  # `raykg inspect` sizes a ring, and does without torch.
    import torch

# An actor call costs 0.5 to 3 ms of CPU, and takes longer to arrive. So a slot has this much room for each actor.
_BYTES_PER_ACTOR = 32 << 20
DEFAULT_BYTES = 1 << 30
_SHARE_OF_A_CONTAINER = 8  # it also holds the model, Ray's object store, the actors and any other loader
_MOST_STEPS = 768  # in a slot. Handing out this many takes far longer than a call, so more would only take memory.
_STEPS_OF_USER_CODE = 8  # it runs in the consumer, which should not stall for long
_UNASSIGNED = Assignment(None, {}, {})


@dataclass(frozen=True, eq=False)
class Handle:
    """The part of a plan that a consumer needs, with the consumer's own settings. With actors, it holds no data."""

    layout: Layout
    made: Mapping[str, Field]
    shown: Mapping[str, Field]
    needs_every_shard: bool
    user_code: ConsumerCode | None
    rank: Rank
    buffer_size: int
    buffer_bytes: int | None
    """None for the default, which depends on the memory of the process that iterates."""
    knows_its_rank: bool = True
    """If not, `rank` is checked against torch.distributed before each epoch."""
    shuffle: bool = True
    merges_axes: bool = False
    """Whether the first two axes of each field are handed out as one."""
    wanted: tuple[str, ...] | None = None
    """As for a `Plan`."""
    device: torch.device | None = None
    timeout: float = 0.0
    filler_first: bool = False
    """As for a `Run`."""
    assignment: Assignment = _UNASSIGNED
    fingerprint: dict[str, Any] | None = None
    """Only in a loader that has no plan to work it out from, such as a pickled copy."""
    packed_recipe: Any = None
    """Where such a loader fetches the function that makes other plans, if it needs one."""

    @classmethod
    def of(cls, plan: Plan, rank: Rank, **settings: Any) -> Handle:
        """Raises a ValueError if one step does not fit in `buffer_bytes`."""
        return cls(plan.layout, {}, {}, False, None, rank, wanted=plan.wanted, **settings).for_plan(plan)

    def for_plan(self, plan: Plan) -> Handle:
        """The same consumer's handle for another plan, which is yet to be assigned."""
        handle = replace(self, layout=plan.layout, made=plan.fields, shown=plan.shown, fingerprint=None)
        handle = replace(handle, needs_every_shard=plan.needs_every_shard, user_code=plan.user_code)
        if handle.step_bytes > (most := self.buffer_bytes or DEFAULT_BYTES):
            raise ValueError(
                f"one step takes {handle.step_bytes:,} bytes, more than buffer_bytes={most:,}. "
                f"{plan.advice()}, or raise buffer_bytes"
            )
        return handle

    @property
    def is_plain(self) -> bool:
        """Whether ranks take turns at whole batches, and not their own shards of each."""
        return self.layout.kind == "plain"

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
        if self.is_plain and self.device:  # A GPU has the whole ring page-locked, however little of it is used.
            n_actors = min(n_actors, 1)
        in_process = steps_at_a_time(self.step_bytes) * self.step_bytes
        wanted = min(n_actors * _BYTES_PER_ACTOR or in_process, room // self.buffer_size)
        most = _STEPS_OF_USER_CODE if self.user_code else min(len(self.steps()), _MOST_STEPS)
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
