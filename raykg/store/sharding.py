"""A store's sharding."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.ids.sharding import Sharding
from raykg.store.manifest import StoreFiles, sharding_file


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
