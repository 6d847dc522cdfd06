"""Writing the files beside a store's splits: the sharding, types, labels, features, candidates and false triples."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg.folders import FileChecksum, Folder
from raykg.ids import balance
from raykg.ids.arrays import to_batch, to_numpy
from raykg.ids.sharding import TABLES, Sharding
from raykg.ids.vocabulary import EntityTypes, Feature, constant
from raykg.ingest.chunks import Chunk, ChunkedGraph, Kept
from raykg.store.manifest import (
    TYPES_FILE,
    false_triples_file,
    feature_file,
    label_file,
    read_column,
    sharding_file,
    shared_candidates_file,
    stored_names,
)
from raykg.store.preparing.driver import TaskDriver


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
    return driver.run_one("Sharding", partial(_write, driver.data, graph.vocabulary.load_types), make)


def check_seed(driver: TaskDriver, graph: ChunkedGraph, sharding: WrittenSharding, seed: int, counts: Any) -> None:
    """Warns the caller of `prepare` if `seed` is why the training triples have such uneven block `counts`."""
    if not balance.is_uneven(counts):
        return
    if driver.run_one(
        "Checking the seed", partial(_is_worse_than_chance, sharding), max(graph.splits["train"], key=len)
    ):
        balance.warn_of_seed(seed, counts, stacklevel=5)


def _is_worse_than_chance(sharding: WrittenSharding, chunk: Chunk) -> bool:
    shards = sharding.table("entity_to_shard")
    return balance.is_worse_than_chance(chunk.load()["triples"], shards, len(sharding.shard_counts))


def _write(
    data: Folder, load_types: Callable[[], EntityTypes | None], make: Callable[[Any], Sharding]
) -> WrittenSharding:
    names, offsets, scattered = load_types() or (None, None, None)
    sharding = make(offsets)
    files = {
        sharding_file(name): data.write_sealed(sharding_file(name), to_batch({name: getattr(sharding, name)}))
        for name in TABLES
    }
    if scattered is not None:
        files[TYPES_FILE] = data.write_sealed(TYPES_FILE, to_batch({"type": scattered}))
    type_counts = None if sharding.entity_type_counts is None else sharding.entity_type_counts.tolist()
    counts = sharding.shard_counts.tolist()
    return WrittenSharding(data, files, counts, type_counts, sharding.fingerprint, offsets, None if offsets else names)


def write_labels(driver: TaskDriver, graph: ChunkedGraph) -> dict[str, FileChecksum]:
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
    return name, data.write_sealed(name, to_batch({column: load()}))
