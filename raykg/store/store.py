"""An open store."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from raykg import checks
from raykg.graph.candidates import check_invertible
from raykg.graph.partition import LOCAL_COLUMNS
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.sharding import Sharding
from raykg.graph.vocabulary import Labels
from raykg.store.blocks import Blocks
from raykg.store.files import StoreFiles
from raykg.store.folder import Folder
from raykg.store.manifest import DATA_FOLDER, MANIFEST, label_file
from raykg.store.sharding import StoredSharding
from raykg.store.triples import StoredTripleSet

_BYTES_VERIFIED_ON_OPENING = 32 << 20


def open_store(path: str | os.PathLike[str]) -> Store:
    """Opens what `prepare` wrote, locally or at a URI that pyarrow knows.

    Every file's size is checked now. So is its checksum if the store is small, and otherwise by each process that
    comes to read it, or by `Store.verify`.

    Raises:
        FileNotFoundError: There is no complete store at `path`.
        ValueError: A file is damaged, or from a newer raykg. The message names it.
    """
    files = StoreFiles.open(Folder.at(path))
    if sum(seal.size for seal in files.manifest.files.values()) <= _BYTES_VERIFIED_ON_OPENING:
        files.verify()
    return Store(files)


def looks_like_store(path: str) -> bool:
    """Also if it is unfinished or damaged, so that `open_store` gets to say so."""
    try:
        folder = Folder.at(path)
        names = folder.sizes()
        has_manifest = MANIFEST in names and b'"raykg-store"' in folder.read(MANIFEST, size=100).to_pybytes()
        return has_manifest or any(map(DATA_FOLDER.fullmatch, names))
    except OSError:
        return False


class Store:
    """A sharded graph on disk. It pickles to its location. Attributes that `KGDataset` has too mean the same."""

    def __init__(self, files: StoreFiles) -> None:
        self._files = files

    def verify(self) -> None:
        """Reads every file, one at a time, and raises a `ValueError` naming the first that was altered."""
        self._files.verify()

    @property
    def n_entity(self) -> int:
        return self._files.manifest.n_entity

    @property
    def n_relation_type(self) -> int:
        return self._files.manifest.n_relation_type

    @property
    def type_offsets(self) -> dict[str, int] | None:
        offsets = self._files.manifest.type_offsets
        return None if offsets is None else dict(offsets)

    @property
    def splits(self) -> dict[str, int]:
        """The number of triples in each split."""
        return {name: sum(map(sum, split.counts)) for name, split in self._files.manifest.splits.items()}

    @cached_property
    def sharding(self) -> Sharding:
        return StoredSharding(self._files)

    @cached_property
    def entity_dict(self) -> Labels | None:
        """Labels by id, loaded on first use."""
        return self._labels("entity")

    @cached_property
    def relation_dict(self) -> Labels | None:
        return self._labels("relation")

    def triples(
        self, split: str, partition_mode: str = "ht_shardpair", add_inverse_triples: bool = False
    ) -> PartitionedTripleSet:
        """As `PartitionedTripleSet.create_from_dataset`, but each actor opens its own partitions from the store."""
        checks.choice("split", split, self._files.manifest.splits)
        blocks = Blocks(self._files, split, checks.flag("add_inverse_triples", add_inverse_triples))
        if blocks.inverse:
            check_invertible(self.n_relation_type, blocks.n_candidates("neg_heads"), blocks.n_candidates("neg_tails"))
        return StoredTripleSet(blocks, checks.choice("partition_mode", partition_mode, LOCAL_COLUMNS))

    def _label_parts(self, kind: str) -> Iterator[pa.Array]:
        names = (label_file(kind, number) for number in itertools.count())
        return map(self._files.column, itertools.takewhile(self._files.manifest.files.__contains__, names))

    def _labels(self, kind: str) -> Labels | None:
        parts = list(self._label_parts(kind))
        return Labels(pa.chunked_array(parts)) if parts else None

    def _entity_labels(self, ids: Sequence[int]) -> dict[int, str]:
        """A few labels, without holding them all."""
        found, first = {}, 0
        for part in self._label_parts("entity"):
            found.update({entity: part[entity - first].as_py() for entity in ids if 0 <= entity - first < len(part)})
            first += len(part)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._files,)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name!r}: {n_triple:,}" for name, n_triple in self.splits.items())
        return (
            f"<Store at {str(self._files.folder)!r}: {self.n_entity:,} entities, {self.n_relation_type:,} relations, "
            f"{self.sharding.n_shard} shards, triples {{{sizes}}}>"
        )
