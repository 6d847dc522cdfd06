"""A stage adds some fields to every batch, and a layout says which rows a step takes and where their values go."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Mapping, NamedTuple, TypeVar

from raykg.kernels.kernel import Array
from raykg_actors.plans import Rank, Run
from raykg_actors.slots import ArraySpec, Output

LayoutType = TypeVar("LayoutType")


class Field(NamedTuple):
    """Declares one array of a batch.

    Attributes:
        shape: For one batch of one shard. The layout puts its own axes in front.
        dtype: NumPy's name for it, such as "int32".
        is_hidden: A hidden field is always made, for the layout or another stage, and never handed out.
        per_row: In plain batches, how much shorter each axis is for each row that a short batch lacks.
        length_field: In plain batches, the hidden field that has the real length of the last axis, if `shape` is only
            the largest.
    """

    shape: tuple[int, ...]
    dtype: str
    is_hidden: bool = False
    per_row: tuple[int, ...] = ()
    length_field: str | None = None


@dataclass(eq=False)
class Work(Generic[LayoutType]):
    """One call for one shard's part of a run of steps. Each layout adds what its stages have in common.

    Attributes:
        layout: The plan's layout.
        fields: Every field that the plan makes, by name.
        shard: The shard whose part is to be written.
        partition: That shard's data, or None if the plan has none.
        out: The arrays to write into. A layout's `put` and `claim` find the shard's part of them.
        run: The steps to make: `epoch`, the first `step`, `n_steps`, and whether to `shuffle`.
        rank: The consumer that they are for.
    """

    layout: LayoutType
    fields: Mapping[str, Field]
    shard: int
    partition: Any
    out: Output
    run: Run
    rank: Rank

    def __contains__(self, field: str) -> bool:
        """Whether that field is wanted from this call."""
        return field in self.out


class Stage:
    """Declares fields, and fills them for a whole run of steps at a time.

    A stage is made in the user's process, cut down by `for_shard`, pickled, and then opened in the process that runs
    it. Each large NumPy array in it is stored once, however many shards and stages have it, and arrives read-only.
    Actors keep what they were sent, so do not change a stage or its arrays while a loader uses it: make a new loader.

    Only `fields` and `fill` must be written.

    Attributes:
        reads: Fields of earlier stages that `fill` reads. They are made even if the user has not asked for them.
    """

    reads: tuple[str, ...] = ()

    def fields(self, layout: Any) -> dict[str, Field]:
        """The fields that this stage adds, by name."""
        raise NotImplementedError

    def fill(self, work: Any) -> None:
        """Writes the fields. It is called if any of them is wanted, and its result may depend on `work` alone."""
        raise NotImplementedError

    def fingerprint(self, source: Any) -> dict[str, Any]:
        """The settings, as JSON values, that must not change between saving a position and resuming from it."""
        return {}

    def for_shard(self, layout: Any, source: Any, shard: int) -> Stage:
        """What is sent to one shard's host. A stage that has a value for every triple keeps only that shard's."""
        return self

    def open(self, layout: Any, partition: Any) -> Stage:
        """A stage that is ready to fill. This is the place to build an index from the shard's data."""
        return self

    def is_portable(self, layout: Any) -> bool:
        """Whether it needs no partition, so that it can run on the consumer's machine wherever the data is."""
        return False

    def needs_every_shard(self, layout: Any) -> bool:
        """Whether a rank's fields are also written by the shards of other ranks."""
        return False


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
