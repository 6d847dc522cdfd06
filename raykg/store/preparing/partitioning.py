"""Writing a split's files: for each shard, the triples whose head is on it, and those whose tail is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.folders import FileChecksum, Folder
from raykg.graph.shards import HEAD, TAIL, block_sizes, query_keys_of
from raykg.ids.arrays import Columns, to_batch
from raykg.ids.digest import digest
from raykg.ids.hashing import mix
from raykg.ingest.chunks import Chunk, ChunkedGraph, RowValues
from raykg.store.manifest import CANDIDATES, StoredSplit, shard_file, stored_names
from raykg.store.preparing.driver import TaskDriver
from raykg.store.preparing.scratch import FileChunk, new_scratch_folder, runs
from raykg.store.preparing.sharding import WrittenSharding

_SIDES = (HEAD, TAIL)


def write_split(
    driver: TaskDriver, graph: ChunkedGraph, name: str, sharding: WrittenSharding
) -> tuple[StoredSplit, dict[str, FileChecksum]]:
    """Gives what the manifest says of the split, and its files."""
    n_shard, chunks = len(sharding.shard_counts), graph.splits[name]
    buckets, folder = new_scratch_folder(driver.data), new_scratch_folder(driver.data)
    frequencies = replace(driver, scratch=buckets).across_chunks(
        f"Counting queries in {name}", chunks, _query_keys, _hash_of_key, _count, 16 * sum(map(len, chunks))
    )
    router = _Router(folder, chunks, frequencies, sharding, stored_names(graph.extra))
    # Each task reads the sharding's tables, so it takes at least as many bytes of triples.
    per_task = 8 * sum(sharding.shard_counts) // (12 * max(map(len, chunks)) + 1) + 1
    groups = [range(len(chunks))[first : first + per_task] for first in range(0, len(chunks), per_task)]
    counts, by_group = np.zeros((n_shard, n_shard), np.int64), {}
    for place, (routed_files, its_counts) in driver.as_completed(f"Partitioning {name}", router.route, groups):
        by_group[place] = routed_files
        counts += its_counts
    buckets.remove()
    largest = int(max(counts.sum(0).max(), counts.sum(1).max()))
    checks.integer(f"the number of {name} triples on one of {n_shard} shards", largest, maximum=checks.MAX_ID)

    routed = [routed_file for place in range(len(groups)) for routed_file in by_group[place]]
    sides_and_shards = [(side, shard) for side in _SIDES for shard in range(n_shard)]
    written = driver.run(f"Writing {name}", partial(_write_shard, driver.data, name, routed, counts), sides_and_shards)
    folder.remove()
    widths = {field.name: field.type.list_size for field in routed[0].schema if field.name in CANDIDATES.values()}
    files = {file: seal for seals, _ in written for file, seal in seals.items()}
    return StoredSplit(counts.tolist(), [its_digest for _, its_digest in written[:n_shard]], widths), files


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
    """Turns a chunk into a file with a part for each head shard, and then one for each tail shard."""

    folder: Folder
    chunks: Sequence[Chunk]
    frequencies: RowValues
    """For each chunk, how often its (head, relation) pairs occur in the split, and then its (relation, tail) pairs."""
    sharding: WrittenSharding
    names: Mapping[str, str]
    """What the store calls the extra columns."""

    def route(self, places: range) -> tuple[list[FileChunk], NDArray[np.int64]]:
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
            routed_files.append(FileChunk.write(self.folder, parts))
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
    data: Folder, split: str, routed_files: Sequence[FileChunk], counts: NDArray[np.int64], where: tuple[int, int]
) -> tuple[dict[str, FileChecksum], str]:
    side, shard = where
    sizes = block_sizes(counts, shard, side)
    next_rows, columns = sizes.cumsum() - sizes, {}
    for routed_file in routed_files:
        part = routed_file.columns(_SIDES.index(side) * len(counts) + shard)
        lengths = np.bincount(part.pop("block"), minlength=len(counts))
        for name, values in part.items():
            if name not in columns:
                columns[name] = np.empty((sizes.sum(), *values.shape[1:]), values.dtype)
            for row, block in zip(next_rows.tolist(), np.split(values, lengths.cumsum()[:-1])):
                columns[name][row : row + len(block)] = block
        next_rows += lengths
    names = {name: shard_file(split, side, shard, name) for name in columns}
    seals = {names[name]: data.write_sealed(names[name], to_batch({name: values})) for name, values in columns.items()}
    return seals, digest(columns["triples"]) if side == HEAD else ""
