"""Writing a store's files: the sharding, labels and features, and each split by head shard and by tail shard."""

from __future__ import annotations

import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.folders import FileChecksum, Folder
from raykg.graph.shards import HEAD, TAIL, block_sizes, query_keys_of
from raykg.ids.arrays import Columns, to_batch, to_numpy
from raykg.ids.hashing import digest, mix
from raykg.ids.sharding import TABLES, Sharding, is_uneven, is_worse_than_chance, warn_of_seed
from raykg.ids.vocabulary import EntityTypes, Feature, constant
from raykg.ingest.chunks import Chunk, ChunkedGraph, Kept, RowValues
from raykg.store.manifest import (
    CANDIDATES,
    TYPES_FILE,
    StoredSplit,
    false_triples_file,
    feature_file,
    label_file,
    read_column,
    shard_file,
    sharding_file,
    shared_candidates_file,
    stored_names,
)
from raykg.store.preparing.driver import TaskDriver
from raykg.store.preparing.scratch import BucketResults, FileChunk, new_scratch_folder, runs


class WrittenSharding(NamedTuple):
    """What the manifest says of the sharding and the types, and where their files are."""

    data: Folder
    files: dict[str, FileChecksum]
    shard_counts: list[int]
    entity_type_counts: list[list[int]] | None
    digest: str
    type_offsets: dict[str, int] | None
    type_names: list[str] | None
    """Only if the types are no ranges."""

    def table(self, name: str) -> NDArray[Any]:
        """Reads one of the sharding's tables."""
        return to_numpy(read_column(self.data, sharding_file(name), self.files[sharding_file(name)]))


def write_sharding(
    driver: TaskDriver, graph: ChunkedGraph, n_shard: int, seed: int, old: Sharding | None
) -> WrittenSharding:
    """Extends `old`, or without it, deals the entities afresh."""
    n_entity, _ = graph.counts
    make = partial(Sharding.create, n_entity, n_shard, seed) if old is None else partial(old.extend, n_entity)
    return driver.run_one("Sharding", partial(_write_tables, driver.data, graph.vocabulary.load_types), make)


def check_seed(driver: TaskDriver, graph: ChunkedGraph, sharding: WrittenSharding, seed: int, counts: Any) -> None:
    """Warns the caller of `prepare` if `seed` is why the training triples have such uneven block `counts`."""
    if not is_uneven(counts):
        return
    if driver.run_one(
        "Checking the seed", partial(_is_worse_than_chance, sharding), max(graph.splits["train"], key=len)
    ):
        warn_of_seed(seed, counts, stacklevel=5)


def _is_worse_than_chance(sharding: WrittenSharding, chunk: Chunk) -> bool:
    shards = sharding.table("entity_to_shard")
    return is_worse_than_chance(chunk.load()["triples"], shards, len(sharding.shard_counts))


def _write_tables(
    data: Folder, load_types: Callable[[], EntityTypes | None], make: Callable[[Any], Sharding]
) -> WrittenSharding:
    names, offsets, scattered = load_types() or (None, None, None)
    sharding = make(offsets)
    files = {
        sharding_file(name): data.write_arrow(sharding_file(name), to_batch({name: getattr(sharding, name)}))
        for name in TABLES
    }
    if scattered is not None:
        files[TYPES_FILE] = data.write_arrow(TYPES_FILE, to_batch({"type": scattered}))
    type_counts = None if sharding.entity_type_counts is None else sharding.entity_type_counts.tolist()
    counts = sharding.shard_counts.tolist()
    return WrittenSharding(data, files, counts, type_counts, sharding.fingerprint, offsets, None if offsets else names)


def write_other_files(driver: TaskDriver, graph: ChunkedGraph) -> dict[str, FileChecksum]:
    """Copies the labels, the features, shared candidates and false triples to files of the store."""
    stems = stored_names(graph.extra)
    files = [
        (label_file(stems.get(kind, kind), place), "label", load)
        for kind, space in graph.vocabulary.spaces.items()
        for place, load in enumerate(space.parts)
    ]
    for split, sides in graph.shared_candidates.items():
        files += [(shared_candidates_file(split, side), side, constant(row)) for side, row in sides.items()]
    files += [(false_triples_file(split), "triples", load) for split, load in graph.false_triples.items()]
    written = driver.run("Writing labels", partial(_write_column, driver.data), files)
    features = [(feature_file(place), each) for place, each in enumerate(graph.vocabulary.features.values())]
    if features:
        written += driver.run("Writing features", partial(_write_feature, driver.data), features)
    return dict(written)


def _write_feature(data: Folder, file: tuple[str, Feature]) -> tuple[str, FileChecksum]:
    """Puts the rows in place in a mapped file, so they need not fit in memory. Object storage gets a copy of it."""
    name, feature = file
    with tempfile.TemporaryDirectory() as temporary:
        path = os.path.join(data.path if data.uri is None else temporary, name)
        mapped = np.lib.format.open_memmap(path, "w+", feature.dtype, feature.shape)
        with open(path, "r+b") as reserved:
            if hasattr(os, "posix_fallocate"):  # A full disk is then an OSError, and not a crash in mid-write.
                os.posix_fallocate(reserved.fileno(), 0, os.path.getsize(path))
        feature.write(mapped)
        mapped.flush()
        content = np.memmap(path, mode="r").data
        if data.uri is not None:
            with data.writing(name) as copy:
                copy.write(content)
        data.sync(name)
        return name, FileChecksum(len(content), hashlib.sha256(content).hexdigest())


def _write_column(data: Folder, file: tuple[str, str, Kept]) -> tuple[str, FileChecksum]:
    name, column, load = file
    return name, data.write_arrow(name, to_batch({column: load()}))


_SIDES = (HEAD, TAIL)
_MOST_STRIPES = 8
_REMOVALS_AT_ONCE = 16  # Each is slow on object storage. A file that one fails to remove goes with its folder.


def write_split(
    driver: TaskDriver, graph: ChunkedGraph, name: str, sharding: WrittenSharding
) -> tuple[StoredSplit, dict[str, FileChecksum]]:
    """Gives what the manifest says of the split, and its files. It discards the split's chunks.

    Scratch files go as soon as they have been read for the last time, so the disk never holds the split twice. For
    that, the (side, shard) pairs are cut into a few *stripes*, which are written one after another. The largest chunk
    stays, since `check_seed` reads it afterwards.
    """
    n_shard, folder = len(sharding.shard_counts), new_scratch_folder(driver.data)
    pairs = [(side, shard) for side in _SIDES for shard in range(n_shard)]
    per_stripe = -(-len(pairs) // _MOST_STRIPES)
    stripes, counts = _partition(driver, graph, name, sharding, folder, per_stripe)
    largest = int(max(counts.sum(0).max(), counts.sum(1).max()))
    checks.integer(f"the number of {name} triples on one of {n_shard} shards", largest, maximum=checks.MAX_ID)

    write, written = partial(_write_shard, driver.data, name, stripes, per_stripe, counts), {}
    with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as removing:
        for place, result in driver.as_completed(f"Writing {name}", write, pairs):
            written[place], stripe = result, place // per_stripe
            if all(each in written for each in range(len(pairs))[stripe * per_stripe :][:per_stripe]):
                removing.map(FileChunk.remove, stripes[stripe])
    folder.remove()
    widths = {field.name: field.type.list_size for field in stripes[0][0].schema if field.name in CANDIDATES.values()}
    files = {file: checksum for place in sorted(written) for file, checksum in written[place][0].items()}
    return StoredSplit(counts.tolist(), [written[shard][1] for shard in range(n_shard)], widths), files


def _partition(
    driver: TaskDriver, graph: ChunkedGraph, name: str, sharding: WrittenSharding, folder: Folder, per_stripe: int
) -> tuple[list[Sequence[FileChunk]], NDArray[np.int64]]:
    """For each stripe, a file in `folder` from each chunk; and the number of triples in each block."""
    n_shard, chunks, buckets = len(sharding.shard_counts), graph.splits[name], new_scratch_folder(driver.data)
    frequencies = replace(driver, scratch=buckets).across_chunks(
        f"Counting queries in {name}", chunks, _query_keys, _hash_of_key, _count, 16 * sum(map(len, chunks))
    )
    dealt = cast(BucketResults, frequencies).dealt
    router = _Router(folder, chunks, frequencies, sharding, stored_names(graph.extra), per_stripe)
    # Each task reads the sharding's tables, so it takes at least as many bytes of triples.
    largest = max(chunks, key=len)
    per_task = 8 * sum(sharding.shard_counts) // (12 * len(largest) + 1) + 1
    groups = [range(len(chunks))[first : first + per_task] for first in range(0, len(chunks), per_task)]
    counts = np.zeros((n_shard, n_shard), np.int64)
    routed: dict[int, list[FileChunk]] = {}
    with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as removing:
        removing.map(FileChunk.remove, [each.rows for each in dealt])
        for group, (files, its_counts) in driver.as_completed(f"Partitioning {name}", router.route, groups):
            routed.update(zip(groups[group], files))
            counts += its_counts
            for place in groups[group]:
                removing.submit(dealt[place].places.remove)
                if (discard := chunks[place].discard) and chunks[place] is not largest:
                    removing.submit(discard)
    buckets.remove()
    return list(zip(*(routed[place] for place in range(len(chunks))))), counts


def _query_keys(chunk: Chunk) -> pa.Table:
    triples = chunk.load()["triples"]
    keys = np.concatenate([query_keys_of(triples, HEAD), ~query_keys_of(triples, TAIL)])  # no key is negative by itself
    return pa.table({"key": keys})


def _hash_of_key(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    return mix(rows["key"].to_numpy())


def _count(rows: pa.Table) -> NDArray[np.uint32]:
    _, query, counts = np.unique(rows["key"].to_numpy(), return_inverse=True, return_counts=True)
    return counts.astype(np.uint32)[query]


@dataclass(frozen=True)
class _Router:
    """Cuts a chunk into a part for each head shard, and then one for each tail shard. Each stripe of them is a file."""

    folder: Folder
    chunks: Sequence[Chunk]
    frequencies: RowValues
    """For each chunk, how often its (head, relation) pairs occur in the split, and then its (relation, tail) pairs."""
    sharding: WrittenSharding
    names: Mapping[str, str]
    """What the store calls the extra columns."""
    per_stripe: int

    def route(self, places: range) -> tuple[list[list[FileChunk]], NDArray[np.int64]]:
        """Also gives the number of triples in each block."""
        shard_of, index_of = self.sharding.table("entity_to_shard"), self.sharding.table("entity_to_idx")
        n_shard = len(self.sharding.shard_counts)
        routed_files, counts = [], np.zeros(n_shard**2, np.int64)
        for place in places:
            columns = self._columns(place)
            triples = columns["triples"] = columns["triples"].copy()
            shards = shard_of.take(triples[:, ::2].T)
            triples[:, ::2] = index_of.take(triples[:, ::2])
            counts += np.bincount(shards[0] * n_shard + shards[1], minlength=n_shard**2)
            parts = (part for near, far in (shards, shards[::-1]) for part in _by_shard(columns, near, far, n_shard))
            stripes = (itertools.islice(parts, self.per_stripe) for _ in range(0, 2 * n_shard, self.per_stripe))
            routed_files.append([FileChunk.write(self.folder, stripe) for stripe in stripes])
        return routed_files, counts.reshape(n_shard, n_shard)

    def _columns(self, place: int) -> Columns:
        first, total = sum(map(len, self.chunks[:place])), sum(map(len, self.chunks))
        by_head, by_tail = self.frequencies(place).reshape(2, -1)
        positions = np.arange(first, first + len(by_head), dtype=np.uint32 if total <= 2**32 else np.int64)
        columns = {self.names.get(name, name): values for name, values in self.chunks[place].load().items()}
        return {**columns, "position": positions, "frequency": by_head + by_tail}


def _by_shard(columns: Columns, near: NDArray[np.int32], far: NDArray[np.int32], n_shard: int) -> list[pa.RecordBatch]:
    """For each `near` shard, its rows in block order, with their `far` shard as "block"."""
    blocks = near * n_shard + far
    order = np.argsort(blocks.astype(np.min_scalar_type(n_shard**2 - 1)), kind="stable")
    rows = {name: values.take(order, axis=0) for name, values in {**columns, "block": far.astype(np.uint16)}.items()}
    return runs(to_batch(rows), np.bincount(near, minlength=n_shard))


def _write_shard(
    data: Folder,
    split: str,
    stripes: Sequence[Sequence[FileChunk]],
    per_stripe: int,
    counts: NDArray[np.int64],
    where: tuple[int, int],
) -> tuple[dict[str, FileChecksum], str]:
    side, shard = where
    sizes = block_sizes(counts, shard, side)
    next_rows, columns = sizes.cumsum() - sizes, {}
    stripe, number = divmod(_SIDES.index(side) * len(counts) + shard, per_stripe)
    for routed_file in stripes[stripe]:
        part = routed_file.columns(number)
        lengths = np.bincount(part.pop("block"), minlength=len(counts))
        for name, values in part.items():
            if name not in columns:
                columns[name] = np.empty((sizes.sum(), *values.shape[1:]), values.dtype)
            for row, block in zip(next_rows.tolist(), np.split(values, lengths.cumsum()[:-1])):
                columns[name][row : row + len(block)] = block
        next_rows += lengths
    names = {name: shard_file(split, side, shard, name) for name in columns}
    checksums = {
        names[name]: data.write_arrow(names[name], to_batch({name: values})) for name, values in columns.items()
    }
    return checksums, digest(columns["triples"]) if side == HEAD else ""
