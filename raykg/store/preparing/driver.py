"""The driver of `prepare`. It keeps chunks in scratch files and runs Ray tasks, so no process holds the graph."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from raykg import checks
from raykg.folders import Folder
from raykg.ids.arrays import Columns, in_one_piece, to_batch
from raykg.ids.hashing import spread
from raykg.ids.numbering import NO_TYPES, distinct, first_places, hash_of_label, ranks, sort_order, types_of
from raykg.ids.vocabulary import RELATIONS, IdSpace
from raykg.ingest.chunks import Chunk, Driver, Kept, Numbered, R, RowValues, T
from raykg.store import tasks
from raykg.store.preparing.scratch import BucketResults, Buckets, FileChunk, cut, gathered, write_results
from raykg_actors import forks

_BUCKETS_PER_TASK = 8  # so that a bucket's hash table stays in the cache
_MAX_BUCKETS = 1024
_QUIET_SECONDS = 30
_SAMPLES_PER_GROUP = 64
_RANGES_PER_TASK = 4  # sorting text is slow, and slower in large pieces


@dataclass(frozen=True)
class TaskDriver(Driver):
    """The folders and the task size of one preparation."""

    keeps_original_ids = False

    data: Folder
    """Where the store's files go."""
    chunks: Folder
    """Scratch space for chunks of triples."""
    scratch: Folder
    """Scratch space for all else, which can go once the labels are written."""
    task_bytes: int

    def run(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results = dict(self.as_completed(title, function, items))
        return [results[place] for place in range(len(items))]

    def as_completed(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Each item's place and result, as they finish, with a progress bar called `title`."""
        if forks.ray_was_inherited():  # No bar, since a forked child shares tqdm's lock with its parent.
            yield from tasks.as_completed(function, items)
            return
        # A terminal gets a live bar. A job's log gets a line now and then, and nothing for short phases.
        pause = 0.1 if sys.stderr and sys.stderr.isatty() else _QUIET_SECONDS
        with tqdm(desc=title, total=len(items), unit="task", leave=False, delay=pause, mininterval=pause) as bar:
            for result in tasks.as_completed(function, items):
                bar.update()
                yield result

    def keep(self, values: NDArray[Any] | pa.Array | pa.ChunkedArray) -> Kept:
        file = FileChunk.of(self.scratch, {"value": in_one_piece(values)})
        return partial(file.array if isinstance(values, np.ndarray) else file.column, "value")

    def keep_chunk(self, rows: Columns) -> Chunk:
        file = FileChunk.of(self.chunks, rows)
        return Chunk(file.columns, len(file), file.n_bytes, file.remove)

    def to_buckets(
        self, rows: pa.Table, hash_of: Callable[[pa.RecordBatch], NDArray[np.uint64]], n_bytes: int
    ) -> Buckets:
        return Buckets.write(self.scratch, *self._cut(rows, hash_of, n_bytes))

    def per_bucket(self, title: str, dealt: Sequence[Any], function: Callable[[pa.Table], NDArray[Any]]) -> RowValues:
        task = partial(_run_on_buckets, self.scratch, dealt, function)
        return BucketResults(dealt, self.run(title, task, self._bucket_groups(dealt)))

    def labels_to_buckets(self, kind: str, labels: pa.ChunkedArray, n_bytes: int) -> Buckets:
        few, uses = distinct(labels) if kind == RELATIONS else (labels, None)
        return self._deal_labels(few, uses, n_bytes)

    def typed_to_buckets(self, labels: pa.ChunkedArray, types: pa.ChunkedArray, n_bytes: int) -> tuple[Any, Any]:
        (labels, uses), (_, kinds) = distinct(labels), distinct(types)
        # Each label goes on with its first type, and with any other, for `types_of` to refuse.
        firsts = first_places(uses, len(labels))
        telling = np.append(firsts, np.flatnonzero(kinds != kinds[firsts][uses]))
        nodes = pa.table([labels.take(uses[telling]), types.take(telling)], NO_TYPES.column_names)
        return self._deal_labels(labels, uses, n_bytes), self.to_buckets(nodes, hash_of_label, n_bytes)

    def _deal_labels(self, labels: Any, uses: NDArray[np.int32] | None, n_bytes: int) -> Buckets:
        """A chunk deals each label once, so that a hub overloads no task. Its rows have `labels[uses]`, or all."""
        parts, places = self._cut(pa.table({"label": labels}), hash_of_label, n_bytes)
        encoded = [part["label"].dictionary_encode() for part in parts]
        firsts = np.cumsum([0, *(len(part.dictionary) for part in encoded)]).tolist()
        places = np.concatenate([part.indices.to_numpy() + first for part, first in zip(encoded, firsts)]).take(places)
        once = (to_batch({"label": part.dictionary}) for part in encoded)
        return Buckets.write(self.scratch, once, places if uses is None else places.take(uses))

    def number(
        self, kind: str, dealt: Sequence[Any], types: Sequence[Any] | None = None, may_be_untyped: bool = False
    ) -> Numbered:
        """Finds each bucket's distinct labels, and deals those to ranges, so that sorting each range sorts them all."""
        title, folder = f"Numbering {kind} labels", self.scratch
        find = partial(_find_distinct, folder, dealt, types, may_be_untyped)
        groups = self.run(f"{title} (1/4)", find, self._bucket_groups(dealt))
        size = checks.integer(f"the number of {kind} labels", sum(len(g.labels) for g in groups), 0, checks.MAX_ID)

        bounds = _bounds(self.task_bytes, groups)
        by_range = self.run(f"{title} (2/4)", partial(_cut_by_range, folder, bounds), [g.labels for g in groups])
        ranked = self.run(f"{title} (3/4)", partial(_rank, folder, by_range), range(len(bounds) + 1))
        to_ids = partial(_ids_of_codes, folder, BucketResults(by_range, [ids for ids, _ in ranked]))
        results = self.run(f"{title} (4/4)", to_ids, list(enumerate(g.codes for g in groups)))

        counts = sorted(sum((group.type_counts for group in groups), Counter()).items())
        firsts = np.cumsum([0, *(count for _, count in counts)]).tolist()
        type_offsets = None if types is None else {name: first for (name, _), first in zip(counts, firsts)}
        space = IdSpace(size, [partial(labels.column, "label") for _, labels in ranked])
        return Numbered(space, type_offsets, BucketResults(dealt, results))

    def _cut(
        self, rows: pa.Table, hash_of: Callable[[pa.RecordBatch], NDArray[np.uint64]], n_bytes: int
    ) -> tuple[list[pa.RecordBatch], NDArray[np.int32]]:
        """Text gets 32-bit offsets, which make smaller files."""
        types = {field.name: pa.string() if field.type == pa.large_string() else field.type for field in rows.schema}
        batch = to_batch({name: in_one_piece(rows[name]).cast(kind) for name, kind in types.items()})
        n_bucket = min(n_bytes * _BUCKETS_PER_TASK // self.task_bytes + 1, _MAX_BUCKETS)
        return cut(batch, spread(hash_of(batch), n_bucket), n_bucket)

    def _bucket_groups(self, dealt: Sequence[Buckets]) -> list[range]:
        """The buckets that each task takes."""
        return self.groups(np.diff(sum(chunk.rows.offsets for chunk in dealt)).tolist())


def _run_on_buckets(
    folder: Folder, dealt: Sequence[Buckets], function: Callable[[pa.Table], NDArray[Any]], buckets: range
) -> FileChunk:
    return write_results(folder, dealt, buckets, [function(rows) for rows in gathered(dealt, buckets)])


class _Group(NamedTuple):
    """What one task found in its buckets of labels."""

    labels: FileChunk
    """Each once, with the columns to sort by."""
    codes: FileChunk
    """Its part of the results, which for now are rows of `labels`."""
    sample: pa.Table
    type_counts: Counter[str]


def _find_distinct(
    folder: Folder, dealt: Sequence[Buckets], types: Sequence[Buckets] | None, may_be_untyped: bool, buckets: range
) -> _Group:
    found, codes, n_found = [], [], 0
    declared = gathered(types or [], buckets)
    for rows in gathered(dealt, buckets):
        column = rows["label"].cast(pa.large_string()) if rows["label"].type == pa.string() else rows["label"]
        encoded = column.combine_chunks().dictionary_encode()
        labels, kinds = encoded.dictionary, {}
        if types is not None:
            kinds["type"] = types_of(labels, next(declared, NO_TYPES).cast(NO_TYPES.schema), may_be_untyped)
        found.append(pa.table({**kinds, "label": labels}))
        codes.append(encoded.indices.to_numpy() + n_found)
        n_found += len(labels)
    table = pa.concat_tables(found)
    counted = [] if types is None else pc.value_counts(table["type"]).to_pylist()
    return _Group(
        FileChunk.of(folder, {name: table[name].combine_chunks() for name in table.column_names}),
        write_results(folder, dealt, buckets, codes),
        table.take(np.random.default_rng(0).integers(n_found or 1, size=min(n_found, _SAMPLES_PER_GROUP))),
        Counter({entry["values"]: entry["counts"] for entry in counted}),
    )


def _bounds(task_bytes: int, groups: Sequence[_Group]) -> pa.Table:
    """Labels that cut the vocabulary into ranges of about one size. They decide the files, and never the ids."""
    sample = pa.concat_tables(group.sample for group in groups)
    n_bytes = sum(group.labels.n_bytes for group in groups)
    n_ranges = min(n_bytes * _RANGES_PER_TASK // task_bytes + 1, len(sample), 2**16)
    return sample.take(sort_order(sample)[np.arange(1, n_ranges) * len(sample) // n_ranges])


def _cut_by_range(folder: Folder, bounds: pa.Table, labels: FileChunk) -> Buckets:
    rows = labels.part()
    order = sort_order(pa.concat_tables([pa.Table.from_batches([rows]), bounds]))
    range_of = np.empty(len(order), np.int64)
    range_of[order] = (order >= len(rows)).cumsum()
    return Buckets.write(folder, *cut(rows, range_of[: len(rows)], len(bounds) + 1))


def _rank(folder: Folder, dealt: Sequence[Buckets], place: int) -> tuple[FileChunk, FileChunk]:
    """Sorts one range. Returns the ids of its labels, and those labels in order."""
    own = range(place, place + 1)
    (rows,) = gathered(dealt, own)
    rows = rows.combine_chunks()
    first, order = sum(int(chunk.rows.lengths[:place].sum()) for chunk in dealt), sort_order(rows)
    labels = FileChunk.of(folder, {"label": rows["label"].take(order).combine_chunks()})
    return write_results(folder, dealt, own, [ranks(order) + np.int32(first)]), labels


def _ids_of_codes(folder: Folder, ids_of_labels: BucketResults, group: tuple[int, FileChunk]) -> FileChunk:
    place, codes = group
    ids, parts = ids_of_labels(place), codes.parts(range(len(codes.lengths)))
    return FileChunk.write(folder, (to_batch({"value": ids.take(part["value"].to_numpy())}) for part in parts))
