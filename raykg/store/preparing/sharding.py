"""Writing the files that describe a store's ids: the sharding, the types, the labels and shared candidates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from raykg.folders import FileChecksum, Folder
from raykg.ids import balance
from raykg.ids.arrays import to_batch, to_numpy
from raykg.ids.sharding import TABLES, Sharding
from raykg.ids.vocabulary import EntityTypes, constant
from raykg.ingest.chunks import Chunk, ChunkedGraph, Kept
from raykg.store.manifest import (
    TYPES_FILE,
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
    """Copies each part of the vocabulary, and each shared row of candidates, to a file of the store."""
    stems = stored_names(graph.extra)
    files = [
        (label_file(stems.get(kind, kind), place), "label", load)
        for kind, space in graph.vocabulary.spaces.items()
        for place, load in enumerate(space.parts)
    ]
    for split, sides in graph.shared_candidates.items():
        files += [(shared_candidates_file(split, side), side, constant(row)) for side, row in sides.items()]
    return dict(driver.run("Writing labels", partial(_write_column, driver.data), files))


def _write_column(data: Folder, file: tuple[str, str, Kept]) -> tuple[str, FileChecksum]:
    name, column, load = file
    return name, data.write_sealed(name, to_batch({column: load()}))
