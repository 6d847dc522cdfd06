"""A stored split, read one shard at a time by whichever process needs it.

The files hold each triple twice: by the shard of its head, and by that of its tail. They are in *block order*: by the
shard of the other end, and then by position in the input. A shard's inverse triples are those of its other file, turned
round, so its two files give its share of the split in every partition mode.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import HEAD, TAIL, Column, Shards, block_sizes, global_ids, global_ids_of_blocks, other_end
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding
from raykg.store import tasks
from raykg.store.manifest import CANDIDATES, StoreFiles, shard_file, sharding_file, shared_candidates_file

T = TypeVar("T")

_COLUMN_OF_INVERSE = {"neg_heads": "neg_tails", "neg_tails": "neg_heads"}


class StoredSharding(Sharding):
    """Opens its three large tables only when they are used, and pickles without them."""

    _files: StoreFiles

    def __init__(self, files: StoreFiles) -> None:
        vars(self)["_files"] = files

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSharding, (self._files,)

    @property
    def n_shard(self) -> int:
        """The number of shards."""
        return len(self._files.manifest.shard_counts)

    @property
    def n_entity(self) -> int:
        return self._files.manifest.n_entity

    @property
    def max_entity_per_shard(self) -> int:
        return -(-self.n_entity // self.n_shard)

    @cached_property
    def entity_to_shard(self) -> NDArray[np.int32]:
        """int32 [entity]: each entity's shard."""
        return self._files.array(sharding_file("entity_to_shard"), (self.n_entity,))

    @cached_property
    def entity_to_idx(self) -> NDArray[np.int32]:
        """int32 [entity]: each entity's local id."""
        return self._files.array(sharding_file("entity_to_idx"), (self.n_entity,))

    @cached_property
    def shard_and_idx_to_entity(self) -> NDArray[np.int32]:
        """int32 [shard, local id]: global ids. Those from `n_entity` up are padding."""
        return self._files.array(sharding_file("shard_and_idx_to_entity"), (self.n_shard, self.max_entity_per_shard))

    @cached_property
    def shard_counts(self) -> NDArray[np.int64]:
        """int64 [shard]: how many real entities each shard has."""
        return frozen(np.array(self._files.manifest.shard_counts, np.int64))

    @cached_property
    def entity_type_counts(self) -> NDArray[np.int64] | None:
        """int64 [shard, type]: how many entities of each type. None without types."""
        counts = self._files.manifest.entity_type_counts
        return None if counts is None else frozen(np.array(counts, np.int64))

    @cached_property
    def entity_type_offsets(self) -> NDArray[np.int64] | None:
        """int64 [shard, type]: each type's first local id. None without types."""
        counts = self.entity_type_counts
        return None if counts is None else frozen(counts.cumsum(1) - counts)

    @property
    def fingerprint(self) -> str:
        return self._files.manifest.sharding_digest


class StoredShards(Shards):
    """Reads a split's files. It pickles to the store's location, and equals any other with the same arguments."""

    is_stored = True

    def __init__(self, files: StoreFiles, split: str, mode: str = "ht_shardpair", inverse: bool = False) -> None:
        self.files, self.split, self.inverse = files, split, inverse
        self._arguments, self._listed = (files, split, mode, inverse), files.manifest.splits[split]
        self._file_counts = in_files = np.array(self._listed.counts, np.int64)
        self._block_counts = blocks = in_files + in_files.T if inverse else in_files
        self._has_blocks = mode == "ht_shardpair"
        counts = blocks if self._has_blocks else blocks.sum(axis=1 if mode == "h_shard" else 0)
        super().__init__(StoredSharding(files), mode, frozen(counts), files.manifest.n_relation_type)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredShards, self._arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredShards) and self._arguments == other._arguments

    def __hash__(self) -> int:
        return hash(self._arguments)

    def read(self, column: str, shard: int, end: int) -> NDArray[Any]:
        """Reads a stored column for the triples whose `end` is on `shard`, in the order of the set."""
        return self._in_set_order(self._read_blocks(column, shard, end), shard, end)

    def column(self, name: str, row_shape: tuple[int, ...], dtype: DTypeLike) -> Column:
        """Returns a stored column of the whole set, without reading it."""
        return Column(self, row_shape, np.dtype(dtype), partial(self.read, name))

    def read_triples(self, shard: int, end: int) -> NDArray[np.int32]:
        triples = self._read_blocks("triples", shard, end)  # in which both ends are local
        if not self._has_blocks and end == self.scoring_end:
            triples = np.require(triples, requirements="W")
            triples[:, other_end(end)] = self._global_ids(triples, other_end(end), shard, end)
        return self._in_set_order(triples, shard, end)

    def read_types(self, shard: int, end: int) -> NDArray[np.int32]:
        """[triple, 2]: the types of head and tail, which must be ranges of ids."""
        firsts = np.array(list((self.files.manifest.type_offsets or {}).values()))
        triples = self._read_blocks("triples", shard, end)
        types = np.empty((len(triples), 2), np.int32)
        for at, column in enumerate((HEAD, TAIL)):
            types[:, at] = firsts.searchsorted(self._global_ids(triples, column, shard, end), "right") - 1
        return self._in_set_order(types, shard, end)

    def shared_candidates(self, column: str) -> NDArray[np.int32] | None:
        """Returns int32 [1, candidate] if all the stored triples have the same candidates, and otherwise None."""
        name = shared_candidates_file(self.split, column)
        if name not in self.files.manifest.files:
            return None
        return frozen(self.files.column(name).flatten().to_numpy()[None].copy())

    def n_candidates(self, column: str) -> int | None:
        """Returns how many "neg_heads" or "neg_tails" a triple has, or None if it has none."""
        shared = self.shared_candidates(column)
        return self._listed.candidates.get(column) if shared is None else shared.shape[1]

    def in_blocks(self) -> Shards:
        return StoredShards(self.files, self.split, "ht_shardpair", self.inverse)

    def with_inverses(self, first_inverse: int) -> list[Shards]:
        assert first_inverse == self.first_inverse
        return [StoredShards(self.files, self.split, self.mode, inverse=True)]

    def degrees(self, end: int) -> NDArray[np.int64]:
        by_shard = np.stack(self.map(partial(self._local_degrees, end)))
        return np.asarray(by_shard[self.sharding.entity_to_shard, self.sharding.entity_to_idx], np.int64)

    def frequencies(self) -> Column:
        return self.column("frequency", (), np.uint32)

    def map(self, function: Callable[[int], T]) -> list[T]:
        return tasks.map_in_tasks(function, range(self.n_shard))

    def _foreign_rows(self, shard: int, end: int) -> NDArray[np.int64]:
        # A triple's row depends on the rest of its partition, so this goes through every shard's positions.
        cuts = block_sizes(self._block_counts, shard, end).cumsum()[:-1]
        return np.concatenate(
            [
                self.offsets[home] + self.read("position", home, self.scoring_end).searchsorted(positions)
                for home, positions in enumerate(np.split(self._read_blocks("position", shard, end), cuts))
            ]
        )

    def _digests(self) -> list[str]:
        if self._has_blocks and not self.inverse:
            return self._listed.digests
        return self.summarise(digest, Column(self, (3,), np.dtype(np.int32), self.read_triples))

    def _local_degrees(self, end: int, shard: int) -> NDArray[np.uint32]:
        local = self._read_blocks("triples", shard, end)[:, end]
        return np.bincount(local, minlength=self.sharding.max_entity_per_shard).astype(np.uint32)

    def _global_ids(self, triples: NDArray[np.int32], column: int, shard: int, end: int) -> NDArray[np.int32]:
        """The heads or tails of the `triples` that `_read_blocks` gave for `shard` and `end`."""
        entities, local = self.sharding.shard_and_idx_to_entity, triples[:, column]
        if column == end:
            return global_ids(entities, shard, local)
        return global_ids_of_blocks(entities, block_sizes(self._block_counts, shard, end), local)

    def _in_set_order(self, values: NDArray[Any], shard: int, end: int) -> NDArray[Any]:
        """Block order is the set's order too, except within a partition that has no blocks."""
        if self._has_blocks or end != self.scoring_end:
            return values
        return values.take(np.argsort(self._read_blocks("position", shard, end), kind="stable"), axis=0)

    def _read_blocks(self, column: str, shard: int, end: int) -> NDArray[Any]:
        """Reads a column in block order. Each block has its stored triples first, and then its inverse ones."""
        stored = self._read_file(column, shard, end)
        if not self.inverse:
            return stored
        # An inverse triple takes its original's values, with the ends swapped. Its position follows all the originals.
        inverses = self._read_file(_COLUMN_OF_INVERSE.get(column, column), shard, other_end(end))
        if column == "triples":
            inverses = inverses[:, ::-1] + np.array([0, self.first_inverse, 0], np.int32)
        elif column == "position":
            inverses = inverses.astype(np.int64) + int(self._file_counts.sum())
        cuts = [block_sizes(self._file_counts, shard, each).cumsum()[:-1] for each in (end, other_end(end))]
        pairs = zip(np.split(stored, cuts[0]), np.split(inverses, cuts[1]))
        return np.concatenate([block for pair in pairs for block in pair])

    def _read_file(self, column: str, shard: int, end: int) -> NDArray[Any]:
        n_triple = int(block_sizes(self._file_counts, shard, end).sum())
        if column in CANDIDATES.values() and (shared := self.shared_candidates(column)) is not None:
            return np.broadcast_to(shared, (n_triple, shared.shape[1]))
        width = {"triples": 3, **self._listed.candidates}.get(column)
        return self.files.array(shard_file(self.split, end, shard, column), (n_triple, width) if width else (n_triple,))


class StoredTripleSet(PartitionedTripleSet):
    """Equal to the set that `create_from_dataset` makes of the same data, and pickles to the store's location.

    Samplers and loaders leave the reading to the actors. `triples` and `triple_sort_idx` load the whole set when they
    are first used. `types`, `neg_heads`, `neg_tails` and the columns of `extra` do so only when they are indexed or
    given to NumPy.
    """

    by_shard: StoredShards

    def __init__(self, shards: StoredShards) -> None:
        # The parent's constructor takes whole arrays. The small fields are set here, and the others are properties.
        vars(self).update(by_shard=shards, sharding=shards.sharding, partition_mode=shards.mode, dummy="none")
        vars(self).update(inverse_triples=shards.inverse, triple_counts=shards.counts, triple_offsets=shards.offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTripleSet, (self.by_shard,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredTripleSet) and self.by_shard == other.by_shard

    def __hash__(self) -> int:
        return hash(self.by_shard)

    @cached_property
    def triples(self) -> NDArray[np.int32]:
        """int32 [triple, 3], loaded whole on first use."""
        return np.asarray(Column(self.by_shard, (3,), np.dtype(np.int32), self.by_shard.read_triples))

    @cached_property
    def triple_sort_idx(self) -> NDArray[np.int64]:
        """int64 [triple]: each triple's row in the input, loaded whole on first use."""
        return frozen(np.asarray(self.by_shard.column("position", (), np.int64)))

    @cached_property
    def types(self) -> Any:
        """Lazy int32 [triple, 2]: the types of head and tail. None unless the types are ranges of ids."""
        if self.by_shard.files.manifest.type_offsets is None:
            return None
        return Column(self.by_shard, (2,), np.dtype(np.int32), self.by_shard.read_types)

    @cached_property
    def neg_heads(self) -> Any:
        """int32 [1 or triple, candidate] in global ids, lazy unless all triples share them; or None."""
        return self._candidates("neg_heads")

    @cached_property
    def neg_tails(self) -> Any:
        """As `neg_heads`, for tails."""
        return self._candidates("neg_tails")

    @cached_property
    def extra(self) -> Any:
        """The extra columns by name, each a lazy array [triple]."""
        manifest = self.by_shard.files.manifest
        return {
            name: self.by_shard.column(manifest.stored_name(name), (), column.dtype)
            for name, column in (manifest.extra or {}).items()
        }

    def _candidates(self, column: str) -> Column | NDArray[np.int32] | None:
        shared, width = self.by_shard.shared_candidates(column), self.by_shard.n_candidates(column)
        if width is None or (shared is not None and not self.inverse_triples):
            return shared
        return self.by_shard.column(column, (width,), np.int32)
