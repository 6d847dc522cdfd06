"""A layout says which rows a step takes, where their values go, and how ranks share the steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from raykg.batches.stage import Field, Work
from raykg.kernels.kernel import Array
from raykg_actors.plans import Rank, Run
from raykg_actors.slots import ArraySpec

# A hidden field: what each step adds to the layout's `counters`.
TALLY = "_tally"


class FilledRun(NamedTuple):
    """A slot as the trainer gets it."""

    views: dict[str, Iterable[Array]]
    """For each field, one view a step."""
    tally: Array
    """int64 [step, counter]"""


class Layout(ABC):
    """The part of a plan that both its hosts and its consumers need. It holds no data, so it pickles small."""

    kind: ClassVar[str]
    """A word for these batches, to tag metrics with."""
    counters: ClassVar[tuple[str, ...]]
    """What `Loader.stats()` counts."""
    n_shard: int
    n_steps: int
    batches_per_step: int

    @abstractmethod
    def shards(self, rank: Rank) -> range:
        """The shards whose batches a rank gets. It raises a ValueError if so many ranks cannot share them."""

    @abstractmethod
    def arrays(self, fields: Mapping[str, Field], rank: Rank) -> dict[str, ArraySpec]:
        """The room that one step takes in a rank's ring."""

    @abstractmethod
    def divide(self, work: Work[Any]) -> Iterable[Work[Any]]:
        """A call as this layout's stages get it, in one or more parts."""

    @abstractmethod
    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        """Cuts a filled slot into steps, for those `fields` that are handed out."""

    def steps(self, first: int, rank: Rank) -> range:
        """The positions that are left in an epoch, from `first` on. They are the same for every rank."""
        return range(first, self.n_steps)

    def batch_numbers(self, steps: range, rank: Rank) -> Iterable[int]:
        """What `batch.position` calls the rank's batch at each of these positions."""
        return steps

    def is_repeat(self, step: int, rank: Rank) -> bool:
        """Whether the rank's batch at this position, the last of its epoch, has only rows that were served already."""
        return False

    def notes(self, rank: Rank) -> Any:
        """What the rank's batches must remember of where they came from."""
        return None

    def report(self, counted: dict[str, int]) -> dict[str, Any]:
        """The counters' totals, as `Loader.stats()` gives them."""
        return counted


class ShardedLayout(Layout):
    """Every field starts with the axes [batch, shard], and each rank gets every step of its own shards."""

    def shards(self, rank: Rank) -> range:
        if self.n_shard % rank.world_size:
            raise ValueError(f"world_size must divide the {self.n_shard} shards, and {rank.world_size} does not")
        each = self.n_shard // rank.world_size
        return range(rank.number * each, (rank.number + 1) * each)

    def arrays(self, fields: Mapping[str, Field], rank: Rank) -> dict[str, ArraySpec]:
        n_own = len(self.shards(rank))
        arrays = {
            name: ArraySpec((self.batches_per_step, n_own, *field.shape), field.dtype) for name, field in fields.items()
        }
        return {**arrays, TALLY: ArraySpec((1, n_own, len(self.counters)), "int64")}
