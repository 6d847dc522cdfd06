"""One consumer's settings, and the size of the ring that follows from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from raykg.kernels.kernel import Array
from raykg.loading.plans.job import StepPlan
from raykg_actors.plans import Run
from raykg_actors.ring import in_whole_pages
from raykg_actors.slots import SlotLayout

# An actor call costs 0.5 to 3 ms of CPU. So it fills up to a quarter of the ring, and this much of each slot.
_BYTES_PER_ACTOR = 20 << 20
_BYTES_IN_PROCESS = 1 << 20  # enough to hide Python, and still in the cache when the consumer reads it
_STEPS_OF_USER_CODE = 8  # it runs in the consumer, which should not stall for long


@dataclass(frozen=True)
class Feed:
    """Everything that one consumer's stream is made from."""

    plan: StepPlan
    user_code: Callable[[Run], Mapping[str, Array]] | None
    shards: range
    shuffle: bool
    merges_axes: bool
    buffer_size: int
    buffer_bytes: int
    timeout: float

    def check_fits(self, shrinking_advice: Callable[[], str]) -> None:
        step_bytes = SlotLayout(self.plan.fields(self.shards), 1).nbytes
        if step_bytes > self.buffer_bytes:
            raise ValueError(
                f"one step takes {step_bytes:,} bytes, more than buffer_bytes={self.buffer_bytes:,}. "
                f"{shrinking_advice()}, or raise buffer_bytes"
            )

    def lay_out_ring(self, n_actors: int) -> tuple[SlotLayout, int]:
        """A slot, and how many there are."""
        fields = self.plan.fields(self.shards)
        step_bytes = SlotLayout(fields, 1).nbytes
        wanted = min(n_actors * _BYTES_PER_ACTOR or _BYTES_IN_PROCESS, self.buffer_bytes // self.buffer_size)
        steps = min(wanted // step_bytes, _STEPS_OF_USER_CODE if self.user_code else self.plan.n_steps)
        layout = SlotLayout(fields, max(steps, 1))
        return layout, min(self.buffer_size, self.buffer_bytes // in_whole_pages(layout.nbytes) or 1)
