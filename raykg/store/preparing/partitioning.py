"""Writing a split's files: for each shard, the triples whose head is on it, and those whose tail is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.folders import FileChecksum, Folder
from raykg.graph.partition import HEAD, TAIL, sizes_around
from raykg.ids.arrays import Columns, to_batch
from raykg.ids.digest import digest
from raykg.store.manifest import CANDIDATES, StoredSplit, shard_file, stored_names
from raykg.store.preparing.chunks import ChunkedGraph
from raykg.store.preparing.exchange import Replies, runs
from raykg.store.preparing.frequencies import count_queries
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.sharding import WrittenSharding
from raykg.store.preparing.workspace import Workspace

_SIDES = (HEAD, TAIL)


def write_split(
    work: Workspace, graph: ChunkedGraph, name: str, sharding: WrittenSharding
) -> tuple[StoredSplit, dict[str, FileChecksum]]:
    """Gives what the manifest says of the split, and its files."""
    n_shard, asked, folder = len(sharding.shard_counts), work.scratch(), work.scratch()
    chunks = graph.splits[name] or [Parcel.of(asked, graph.no_rows)]
    router = _Router(folder, chunks, count_queries(work, name, chunks, asked), sharding, stored_names(graph.extra))
    # Each task reads the sharding's tables, so it takes at least as many bytes of triples.
    per_task = 8 * sum(sharding.shard_counts) // (12 * max(map(len, chunks)) + 1) + 1
    groups = [range(len(chunks))[first : first + per_task] for first in range(0, len(chunks), per_task)]
    counts, by_group = np.zeros((n_shard, n_shard), np.int64), {}
    for place, (parcels, its_counts) in work.as_completed(f"Partitioning {name}", router.route, groups):
        by_group[place] = parcels
        counts += its_counts
    asked.remove()
    largest = int(max(counts.sum(0).max(), counts.sum(1).max()))
    checks.integer(f"the number of {name} triples on one of {n_shard} shards", largest, maximum=checks.MAX_ID)

    routed = [parcel for place in range(len(groups)) for parcel in by_group[place]]
    sides_and_shards = [(side, shard) for side in _SIDES for shard in range(n_shard)]
    written = work.run(f"Writing {name}", partial(_write_shard, work.data, name, routed, counts), sides_and_shards)
    folder.remove()
    widths = {field.name: field.type.list_size for field in chunks[0].schema if field.name in CANDIDATES.values()}
    files = {file: seal for seals, _ in written for file, seal in seals.items()}
    return StoredSplit(counts.tolist(), [its_digest for _, its_digest in written[:n_shard]], widths), files


@dataclass(frozen=True)
class _Router:
    """Turns a chunk into a parcel with a part for each head shard, and then one for each tail shard."""

    folder: Folder
    chunks: Sequence[Parcel]
    frequencies: Replies
    sharding: WrittenSharding
    names: Mapping[str, str]
    """What the store calls the extra columns."""

    def route(self, places: range) -> tuple[list[Parcel], NDArray[np.int64]]:
        """Also gives the number of triples in each block."""
        shard_of, index_of = self.sharding.table("entity_to_shard"), self.sharding.table("entity_to_idx")
        n_shard = len(self.sharding.shard_counts)
        parcels, counts = [], np.zeros(n_shard**2, np.int64)
        for place in places:
            columns = self._columns(place)
            triples = columns["triples"] = columns["triples"].copy()
            shards = shard_of.take(triples[:, ::2].T)
            triples[:, ::2] = index_of.take(triples[:, ::2])
            counts += np.bincount(shards[0] * n_shard + shards[1], minlength=n_shard**2)
            parts = (part for near, far in (shards, shards[::-1]) for part in _by_shard(columns, near, far, n_shard))
            parcels.append(Parcel.write(self.folder, parts))
        return parcels, counts.reshape(n_shard, n_shard)

    def _columns(self, place: int) -> Columns:
        first, total = sum(map(len, self.chunks[:place])), sum(map(len, self.chunks))
        by_head, by_tail = self.frequencies.collect(place).reshape(2, -1)
        positions = np.arange(first, first + len(by_head), dtype=np.uint32 if total <= 2**32 else np.int64)
        columns = {self.names.get(name, name): values for name, values in self.chunks[place].columns().items()}
        return {**columns, "position": positions, "frequency": by_head + by_tail}


def _by_shard(columns: Columns, near: NDArray[np.int32], far: NDArray[np.int32], n_shard: int) -> list[pa.RecordBatch]:
    """For each `near` shard, its rows in block order, with their `far` shard as "block"."""
    blocks = near * n_shard + far
    order = np.argsort(blocks.astype(np.min_scalar_type(n_shard**2 - 1)), kind="stable")
    rows = {name: values.take(order, axis=0) for name, values in {**columns, "block": far.astype(np.uint16)}.items()}
    return runs(to_batch(rows), np.bincount(near, minlength=n_shard))


def _write_shard(
    data: Folder, split: str, parcels: Sequence[Parcel], counts: NDArray[np.int64], where: tuple[int, int]
) -> tuple[dict[str, FileChecksum], str]:
    side, shard = where
    sizes = sizes_around(counts, shard, side)
    next_rows, columns = sizes.cumsum() - sizes, {}
    for parcel in parcels:
        part = parcel.columns(_SIDES.index(side) * len(counts) + shard)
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
