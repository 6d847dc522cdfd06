"""A stage adds some fields to every batch, and a layout says which rows a step takes and where their values go."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Generic, Mapping, NamedTuple, TypeVar, Union

import numpy as np

from raykg import checks
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array
from raykg_actors.hosts import Rank, Run
from raykg_actors.ring import ArraySpec, Output

LayoutType = TypeVar("LayoutType")

# The fingerprint's entry for stages that have no `fingerprint` of their own.
STAGE_ATTRIBUTES = "your stages' attributes"


class Field(NamedTuple):
    """Declares one array of a batch.

    Attributes:
        shape: Its axes in one batch. Each is a number or, in plain batches, a name such as "row", or a function from
            the batch's number of rows to a length. In sharded batches, the axes [batch, shard] come in front.
        dtype: NumPy's name for it, such as "int32".
        is_hidden: A hidden field is always made, for the layout or another stage, and never handed out.
    """

    shape: tuple[Any, ...]
    dtype: str
    is_hidden: bool = False


class AtMost(NamedTuple):
    """An axis whose length differs from batch to batch. A stage names it in `axes`.

    Attributes:
        largest: The greatest length, for which each batch has room.
    """

    largest: int


Length = Union[int, Callable[[int], int], AtMost]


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

    Subclass it, and write `fields` and `fill`. Give it to `TripleLoader` in `stages`, or return it from a sharded
    sampler's `batch_stages`. It runs in the actors, so it must pickle, should not import torch, and must be pure: any
    call may be repeated elsewhere. Each large NumPy array in it is stored once on each node, and arrives read-only.
    Actors keep what they were sent, so to change a stage or its arrays, make a new loader.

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

    def axes(self, layout: Any) -> dict[str, Length]:
        """The axes that this stage names in plain batches: each a number, a function of the rows, or an `AtMost`."""
        return {}

    def fingerprint(self, source: Any) -> dict[str, Any]:
        """The settings, as JSON values, that must not change between saving a position and resuming from it.

        By default, a hash of the stage's attributes: its arrays, numbers and strings, and collections of those.
        """
        if type(self).__module__.startswith("raykg."):  # the plan's own settings cover the built-in stages
            return {}
        of_class = {name: value for cls in type(self).__mro__[::-1] for name, value in vars(cls).items()}
        public = {name: value for name, value in of_class.items() if name[0] != "_" and not callable(value)}
        return {STAGE_ATTRIBUTES: digest_of_values({**public, **vars(self)})}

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

    def cost(self, layout: Any) -> tuple[int, list[Array]]:
        """For `raykg inspect`: the bytes that an actor holds for each triple, and the tables that a node shares."""
        return 0, []


def digest_of_values(value: Any) -> str:
    """A hash of the arrays, numbers and strings in `value`, which is the same in any process. The rest is ignored."""
    return hashlib.sha256(repr(list(_plain_values(value))).encode()).hexdigest()[:16]


def _plain_values(value: Any) -> Iterator[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (numbers.Number, str, bytes)):
        yield value
    elif isinstance(value, (list, tuple)):
        yield [plain for each in value for plain in _plain_values(each)]
    elif isinstance(value, (Mapping, set, frozenset)):
        entries = value.items() if isinstance(value, Mapping) else zip(value, value)
        yield sorted(repr([*_plain_values(key), found]) for key, each in entries for found in _plain_values(each))
    elif isinstance(value, functools.partial):
        yield from _plain_values([value.args, value.keywords])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _plain_values([getattr(value, each.name, None) for each in dataclasses.fields(value)])
    elif hasattr(type(value), "__array__"):
        array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        yield from _plain_values(array.tolist()) if array.dtype.hasobject else [digest(array)]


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

    def own_fields(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """The hidden fields that `split` needs, in order to cut out these `fields`."""
        return {}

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
        return own_shards(self.n_shard, rank)

    def arrays(self, fields: Mapping[str, Field], rank: Rank) -> dict[str, ArraySpec]:
        n_own = len(self.shards(rank))
        for name, field in fields.items():
            if not all(isinstance(axis, numbers.Integral) for axis in field.shape):
                raise ValueError(
                    f"the field {name!r} has the shape {field.shape}, but only plain batches have named axes; "
                    "give numbers, or use layout.per_triple(dtype)"
                )
        arrays = {
            name: ArraySpec((self.batches_per_step, n_own, *field.shape), field.dtype) for name, field in fields.items()
        }
        return {**arrays, TALLY: ArraySpec((1, n_own, len(self.counters)), "int64")}


def own_shards(n_shard: int, rank: Rank) -> range:
    """A rank's run of the shards. It raises a ValueError if so many ranks cannot share them evenly."""
    if n_shard % rank.world_size:
        raise ValueError(f"world_size must divide the {n_shard} shards, and {rank.world_size} does not")
    each = n_shard // rank.world_size
    return range(rank.number * each, (rank.number + 1) * each)


def checked_rank(rank: Any, world_size: Any) -> Rank:
    """The rank that a user's two arguments name."""
    world_size = checks.integer("world_size", world_size, 1)
    return Rank(checks.integer("rank", rank, maximum=world_size - 1), world_size)
