"""A `PartitionedTripleSet` that stays in its store."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.store.blocks import Blocks
from raykg.store.lazy_rows import LazyRows
from raykg.store.shards import TriplesInStore


class StoredTripleSet(PartitionedTripleSet):
    """Equal to the set that `create_from_dataset` makes of the same data, and pickles to the store's location.

    Samplers and loaders leave the reading to the actors. `triples` and `triple_sort_idx` load the whole set when they
    are first used. `types`, `neg_heads`, `neg_tails` and the columns of `extra` do so only when they are indexed or
    given to NumPy.
    """

    _stored: TriplesInStore

    def __init__(self, blocks: Blocks, partition_mode: str) -> None:
        # The parent's constructor takes whole arrays. The small fields are set here, and the others are properties.
        stored = TriplesInStore(blocks, partition_mode)
        vars(self).update(_stored=stored, sharding=stored.sharding, partition_mode=partition_mode, dummy="none")
        vars(self).update(inverse_triples=blocks.inverse, triple_counts=stored.counts, triple_offsets=stored.offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTripleSet, (self._stored.blocks, self.partition_mode)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredTripleSet) and self.by_shard == other.by_shard

    def __hash__(self) -> int:
        return hash(self._stored)

    @property
    def by_shard(self) -> TriplesInStore:
        return self._stored

    @cached_property
    def triples(self) -> NDArray[np.int32]:
        """int32 [triple, 3], loaded whole on first use."""
        return np.asarray(self._stored.lazy_triples())

    @cached_property
    def triple_sort_idx(self) -> NDArray[np.int64]:
        """int64 [triple]: each triple's row in the input, loaded whole on first use."""
        return frozen(np.asarray(self._stored.lazy_column("position", (), np.int64)))

    @cached_property
    def types(self) -> Any:
        """Lazy int32 [triple, 2]: the types of head and tail. None unless the types are ranges of ids."""
        return None if self._stored.blocks.files.manifest.type_offsets is None else self._stored.lazy_types()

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
        manifest = self._stored.blocks.files.manifest
        return {
            name: self._stored.lazy_column(manifest.stored_name(name), (), column.dtype)
            for name, column in (manifest.extra or {}).items()
        }

    def _candidates(self, column: str) -> LazyRows | NDArray[np.int32] | None:
        blocks = self._stored.blocks
        shared, width = blocks.shared_candidates(column), blocks.n_candidates(column)
        if width is None or (shared is not None and not self.inverse_triples):
            return shared
        return self._stored.lazy_column(column, (width,), np.int32)
