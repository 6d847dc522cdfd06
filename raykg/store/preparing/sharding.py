"""Writing the sharding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from raykg.graph import balance
from raykg.graph.sharding import Sharding
from raykg.store.columns import to_batch, to_numpy
from raykg.store.files import read_column
from raykg.store.folder import Folder, Seal
from raykg.store.manifest import sharding_file
from raykg.store.preparing.chunks import Graph
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.work import Work


class WrittenSharding(NamedTuple):
    data: Folder
    files: dict[str, Seal]
    shard_counts: list[int]
    entity_type_counts: list[list[int]] | None
    digest: str

    def table(self, name: str) -> NDArray[Any]:
        return to_numpy(read_column(self.data, sharding_file(name), self.files[sharding_file(name)]))


def write_sharding(work: Work, graph: Graph, n_shard: int, seed: int) -> WrittenSharding:
    create = partial(Sharding.create, graph.n_entity, n_shard, seed, graph.type_offsets)
    return work.run_one("Sharding", partial(_write, work.data), create)


def check_seed(work: Work, graph: Graph, sharding: WrittenSharding, seed: int, counts: Any) -> None:
    """Warns the caller of `prepare` if `seed` is why the training triples have such uneven block `counts`."""
    if not balance.is_uneven(counts):
        return
    if work.run_one("Checking the seed", partial(_is_worse_than_chance, sharding), max(graph.splits["train"], key=len)):
        balance.warn_of_seed(seed, counts, stacklevel=5)


def _is_worse_than_chance(sharding: WrittenSharding, chunk: Parcel) -> bool:
    shards = sharding.table("entity_to_shard")
    return balance.is_worse_than_chance(chunk.columns()["triples"], shards, len(sharding.shard_counts))


def _write(data: Folder, create: Callable[[], Sharding]) -> WrittenSharding:
    sharding = create()
    files = {
        sharding_file(name): data.write_sealed(sharding_file(name), to_batch({name: getattr(sharding, name)}))
        for name in ("entity_to_shard", "entity_to_idx", "shard_and_idx_to_entity")
    }
    type_counts = None if sharding.entity_type_counts is None else sharding.entity_type_counts.tolist()
    return WrittenSharding(data, files, sharding.shard_counts.tolist(), type_counts, sharding.fingerprint)
