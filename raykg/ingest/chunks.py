"""A graph as chunks of rows, and the driver that keeps the chunks and runs functions on them.

Each rule of `KGDataset.read` and `prepare` is a function of one chunk. The two differ only in their `Driver`.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Callable, ClassVar, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.vocabulary import ENTITIES, RELATIONS, IdSpace, Vocabulary, constant
from raykg.readers.interface import Skipped

T = TypeVar("T")
R = TypeVar("R")

ORIGINAL_IDS = "original_triple_ids"
WORKING_BYTES_PER_ROW = 32  # what a function of a chunk needs for each row, beside the row itself

# Loads an array that a driver keeps. It pickles, so a task can call it.
Kept = Callable[[], Any]
# Given a chunk's place among several, loads a value for each of its rows.
RowValues = Callable[[int], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Chunk:
    """A run of a split's rows, which one task can hold.

    It has "triples", int32 [row, 3]; the `extra_column` of each name; and perhaps "neg_heads", "neg_tails" and
    `ORIGINAL_IDS`.
    """

    load: Callable[[], Columns]
    n_row: int
    n_bytes: int
    discard: Callable[[], None] | None = None
    """Removes its scratch file, if it has one."""
    load_into: Callable[[NDArray[np.int32]], Columns] | None = None
    """As `load`, but puts the triples in the given array, for a chunk that has to assemble them anyway."""

    @classmethod
    def of(cls, rows: Columns) -> Chunk:
        """Returns a chunk that holds these arrays, without a copy."""
        return cls(constant(rows), len(rows["triples"]), sum(values.nbytes for values in rows.values()))

    def __len__(self) -> int:
        return self.n_row


@dataclass(frozen=True)
class ChunkedGraph:
    """All of a graph once its labels are ids. Whatever belongs to a triple is in its chunk, and so follows it."""

    vocabulary: Vocabulary
    extra: Sequence[str]
    """The names of the extra columns."""
    splits: Mapping[str, Sequence[Chunk]]
    """Each split has at least one chunk, if only an empty one that shows its columns."""
    shared_candidates: Mapping[str, Columns] = field(default_factory=dict)
    """For some splits, the "neg_heads" or "neg_tails" that all their triples share, as int32 [1, candidate]."""
    has_candidates: bool = False
    skipped: Skipped = field(default_factory=Skipped)
    skipped_unknown: Mapping[str, int] = field(default_factory=dict)
    n_duplicates_removed: int = 0
    false_triples: Mapping[str, Kept] = field(default_factory=dict)
    """For some splits, int32 [triple, 3]: the triples that are known to be false."""
    skipped_false_triples: int = 0
    skipped_entities: int = 0

    @classmethod
    def of(cls, vocabulary: Vocabulary, extra: Sequence[str], splits: Mapping[str, Columns]) -> ChunkedGraph:
        """Makes one chunk of each split's arrays, among which candidates may have a single, shared row."""
        parted = {split: without_shared(rows) for split, rows in splits.items()}
        chunks = {split: [Chunk.of(own)] for split, (own, _) in parted.items()}
        has_candidates = any(rows.keys() & CANDIDATE_COLUMNS for rows in splits.values())
        return cls(vocabulary, extra, chunks, {split: shared for split, (_, shared) in parted.items()}, has_candidates)

    @property
    def counts(self) -> tuple[int, int]:
        """The number of entities, and of relations."""
        return self.vocabulary.spaces[ENTITIES].size, self.vocabulary.spaces[RELATIONS].size

    @property
    def sizes(self) -> dict[str, int]:
        """The number of triples in each split."""
        return {split: sum(map(len, chunks)) for split, chunks in self.splits.items()}

    @property
    def chunks(self) -> list[Chunk]:
        """The chunks of all the splits, in order."""
        return [chunk for chunks in self.splits.values() for chunk in chunks]

    def load(self, split: str) -> Columns:
        """Loads all of a split into this process, with any shared candidates."""
        return {**joined(self.splits[split]), **self.shared_candidates.get(split, {})}

    def with_chunks(self, splits: Mapping[str, Sequence[Chunk]]) -> ChunkedGraph:
        """Returns the graph with other splits, and discards the chunks that those no longer have."""
        graph = replace(self, splits=splits)
        for chunk in set(self.chunks) - set(graph.chunks):
            if chunk.discard:
                chunk.discard()
        return graph

    def rewritten(
        self, driver: Driver, title: str, rule: Callable[[Columns, Columns], Columns], tables: Mapping[str, Kept]
    ) -> ChunkedGraph:
        """Replaces each chunk with `rule(rows, tables)`. A task loads the `tables` once, for all of its chunks."""
        groups = driver.grouped(self.chunks, lambda chunk: chunk.n_bytes)
        done = driver.run(title, partial(_rewrite, driver, rule, tables), groups)
        return self.with_chunks(flattened(regrouped(itertools.chain(*done), self.splits)))


def _rewrite(
    driver: Driver, rule: Callable[[Columns, Columns], Columns], tables: Mapping[str, Kept], chunks: Sequence[Chunk]
) -> list[list[Chunk]]:
    loaded = {name: load() for name, load in tables.items()}
    return [driver.keep_rows(rule(chunk.load(), loaded)) for chunk in chunks]


def without_shared(rows: Columns) -> tuple[Columns, Columns]:
    """Returns a split's arrays that have a row for each triple, and its candidates that have one row for all."""
    shared = {side: rows[side] for side in CANDIDATE_COLUMNS if len(rows.get(side, ())) == 1}
    return {name: values for name, values in rows.items() if name not in shared}, shared


def joined(chunks: Sequence[Chunk]) -> Columns:
    """Loads chunks in turn into read-only arrays, which a dataset need not copy. A single chunk is not copied."""
    if len(chunks) == 1:
        return chunks[0].load()
    ends = list(itertools.accumulate(map(len, chunks)))
    whole: Columns = {"triples": np.empty((ends[-1], 3), np.int32)}
    for chunk, end in zip(chunks, ends):
        rows = chunk.load_into(whole["triples"][end - len(chunk) : end]) if chunk.load_into else chunk.load()
        for name, values in rows.items():
            if name not in whole:
                whole[name] = np.empty((ends[-1], *values.shape[1:]), values.dtype)
            whole[name] = whole[name].astype(np.result_type(whole[name], values), copy=False)
            whole[name][end - len(chunk) : end] = values  # NumPy skips this if they are there already.
    return {name: checks.owned(values) for name, values in whole.items()}


def take(rows: Columns, places: NDArray[np.int64]) -> Columns:
    """Returns the rows at some places."""
    return {column: values.take(places, axis=0) for column, values in rows.items()}


def regrouped(items: Iterable[T], like: Mapping[str, Sized]) -> dict[str, list[T]]:
    """Deals items, one for each chunk of all the splits, back to their splits."""
    remaining = iter(items)
    return {split: list(itertools.islice(remaining, len(chunks))) for split, chunks in like.items()}


def flattened(splits: Mapping[str, Iterable[Iterable[Chunk]]]) -> dict[str, list[Chunk]]:
    """Joins each split's lists of chunks."""
    return {split: list(itertools.chain(*lists)) for split, lists in splits.items()}


class Numbered(NamedTuple):
    """What `Driver.number` makes of one kind of label."""

    space: IdSpace
    type_offsets: dict[str, int] | None
    ids: RowValues


class Driver(ABC):
    """Keeps arrays, and runs functions. Functions and their results must pickle, and be safe to run twice.

    What depends on rows of other chunks, such as whether a row repeats one, goes through *buckets*. Each chunk deals
    its rows to buckets by a hash, and a function then sees all the rows of one bucket at a time, in their order. All
    the chunks must give the same `n_bytes`, the rough size of all their rows, which decides the number of buckets.
    """

    keeps_original_ids: ClassVar[bool]
    """Whether splitting adds `ORIGINAL_IDS`."""
    task_bytes: int
    """The data that one task takes on. It needs a few times as much memory."""

    @abstractmethod
    def run(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Runs a task for each item, and gives the results in order. `title` is for a progress bar."""

    @abstractmethod
    def keep(self, values: NDArray[Any] | pa.Array | pa.ChunkedArray) -> Kept:
        """Keeps a NumPy or Arrow array, and returns a function that loads it as the same of the two."""

    @abstractmethod
    def keep_chunk(self, rows: Columns) -> Chunk:
        """Keeps some rows as one chunk."""

    @abstractmethod
    def to_buckets(self, rows: pa.Table, hash_of: Callable[[pa.RecordBatch], NDArray[np.uint64]], n_bytes: int) -> Any:
        """Deals one chunk's rows to buckets, for `per_bucket`, or as `types` for `number`."""

    @abstractmethod
    def per_bucket(self, title: str, dealt: Sequence[Any], function: Callable[[pa.Table], NDArray[Any]]) -> RowValues:
        """Runs `function`, which gives a value for each row of a bucket, on what some chunks have dealt."""

    @abstractmethod
    def labels_to_buckets(self, kind: str, labels: pa.ChunkedArray, n_bytes: int) -> Any:
        """Deals one chunk's labels to buckets, for the next `number` of this `kind`."""

    @abstractmethod
    def typed_to_buckets(self, labels: pa.ChunkedArray, types: pa.ChunkedArray, n_bytes: int) -> tuple[Any, Any]:
        """The same for entities that each come with a type. Returns an item for `dealt`, and one for `types`."""

    @abstractmethod
    def number(
        self, kind: str, dealt: Sequence[Any], types: Sequence[Any] | None = None, may_be_untyped: bool = False
    ) -> Numbered:
        """Gives ids to the labels that some chunks have dealt, by the rule in `raykg.readers.inputs`.

        Args:
            kind: What the labels are of.
            dealt: All that has been dealt for this kind.
            types: From `typed_to_buckets`; or from `to_buckets`, rows with a "label" and a "type" by `hash_of_label`.
            may_be_untyped: See `raykg.ids.numbering.types_of`.
        """

    def run_one(self, title: str, function: Callable[[T], R], item: T) -> R:
        """Runs one task, so that on Ray, its memory is a worker's."""
        return self.run(title, function, [item])[0]

    def keep_rows(self, rows: Columns) -> list[Chunk]:
        """Keeps any number of rows, as one or more chunks."""
        n_row, n_bytes = len(rows["triples"]), sum(values.nbytes for values in rows.values())
        n_chunk = min((n_bytes + WORKING_BYTES_PER_ROW * n_row) // (2 * self.task_bytes) + 1, n_row or 1)
        runs = zip(*(np.array_split(values, n_chunk) for values in rows.values()))
        return [self.keep_chunk(dict(zip(rows, run))) for run in runs]

    def groups(self, sizes: Iterable[int]) -> list[range]:
        """Deals consecutive items, of these sizes in bytes, to tasks."""
        groups: list[range] = []
        load = 0
        for place, size in enumerate(sizes):
            if groups and load + size <= self.task_bytes:
                groups[-1], load = range(groups[-1].start, place + 1), load + size
            else:
                groups.append(range(place, place + 1))
                load = size
        return groups

    def grouped(self, items: Sequence[T], size_of: Callable[[T], int]) -> list[Sequence[T]]:
        """Returns the items themselves, in such `groups`."""
        return [items[group.start : group.stop] for group in self.groups(map(size_of, items))]

    def across_chunks(
        self,
        title: str,
        items: Sequence[T],
        rows_of: Callable[[T], pa.Table],
        hash_of: Callable[[pa.RecordBatch], NDArray[np.uint64]],
        function: Callable[[pa.Table], NDArray[Any]],
        n_bytes: int,
    ) -> RowValues:
        """Deals the `rows_of` each item to buckets, and runs `function` on each bucket."""
        dealt = self.run(f"{title} (1/2)", partial(self._deal, rows_of, hash_of, n_bytes), items)
        return self.per_bucket(f"{title} (2/2)", dealt, function)

    def _deal(self, rows_of: Callable[[T], pa.Table], hash_of: Any, n_bytes: int, item: T) -> Any:
        return self.to_buckets(rows_of(item), hash_of, n_bytes)
