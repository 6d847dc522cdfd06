"""A stored split, read around one shard at a time.

The files hold each triple twice: by the shard of its head, and by that of its tail. A shard's inverse triples are its
other file's, turned round, so its two files give its share of the split in every partition mode.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.graph.partition import other_end, sizes_around
from raykg.store.manifest import CANDIDATES, StoredSplit, StoreFiles, shard_file, shared_candidates_file
from raykg.store.sharding import StoredSharding

_SWAPPED = {"neg_heads": "neg_tails", "neg_tails": "neg_heads"}


@dataclass(frozen=True)
class Blocks:
    """Arrays *around* a shard have a row for each triple whose `kept` entity, HEAD or TAIL, is on it.

    They are in *block order*: by the shard of the other entity, and then by position in the input.
    """

    files: StoreFiles
    name: str
    inverse: bool

    @property
    def split(self) -> StoredSplit:
        """What the manifest says of this split."""
        return self.files.manifest.splits[self.name]

    @cached_property
    def sharding(self) -> StoredSharding:
        """The store's sharding."""
        return StoredSharding(self.files)

    @cached_property
    def _stored_counts(self) -> NDArray[np.int64]:
        return np.array(self.split.counts, np.int64)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """[head shard, tail shard]"""
        return frozen(self._stored_counts + self._stored_counts.T if self.inverse else self._stored_counts)

    def around(self, column: str, shard: int, kept: int) -> NDArray[Any]:
        """Returns a stored column for the triples around a shard. In "triples", both entities are local."""
        stored = self._stored(column, shard, kept)
        if not self.inverse:
            return stored
        other = other_end(kept)
        inverses = self._inverted(column, self._stored(_SWAPPED.get(column, column), shard, other))
        cuts = [sizes_around(self._stored_counts, shard, side).cumsum()[:-1] for side in (kept, other)]
        pairs = zip(np.split(stored, cuts[0]), np.split(inverses, cuts[1]))
        return np.concatenate([block for pair in pairs for block in pair])

    def sizes(self, shard: int, kept: int) -> NDArray[np.int64]:
        """Returns [shard]: how many of the triples around `shard` have their other entity on each shard."""
        return sizes_around(self.counts, shard, kept)

    def global_ids(self, triples: NDArray[np.int32], side: int, shard: int, kept: int) -> NDArray[np.int32]:
        """The heads or tails of the `triples` around a shard."""
        local, tables = triples[:, side], self.sharding.shard_and_idx_to_entity
        if side == kept:
            return np.asarray(tables[shard][local])
        blocks = np.split(local, self.sizes(shard, kept).cumsum()[:-1])
        return np.concatenate([table[block] for table, block in zip(tables, blocks)])

    def shared_candidates(self, column: str) -> NDArray[np.int32] | None:
        """Returns int32 [1, candidate] if all the stored triples have the same candidates, and otherwise None."""
        name = shared_candidates_file(self.name, column)
        if name not in self.files.manifest.files:
            return None
        return frozen(self.files.column(name).flatten().to_numpy()[None].copy())

    def n_candidates(self, column: str) -> int | None:
        """Returns how many "neg_heads" or "neg_tails" a triple has, or None if it has none."""
        shared = self.shared_candidates(column)
        return self.split.candidates.get(column) if shared is None else shared.shape[1]

    def _stored(self, column: str, shard: int, side: int) -> NDArray[Any]:
        n_triple = int(sizes_around(self._stored_counts, shard, side).sum())
        if column in CANDIDATES.values() and (shared := self.shared_candidates(column)) is not None:
            return np.broadcast_to(shared, (n_triple, shared.shape[1]))
        width = {"triples": 3, **self.split.candidates}.get(column)
        return self.files.array(shard_file(self.name, side, shard, column), (n_triple, width) if width else (n_triple,))

    def _inverted(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        """An inverse has its original's frequency, since its two queries are the original's two."""
        if column == "triples":
            return np.asarray(values[:, ::-1] + np.array([0, self.files.manifest.n_relation_type, 0], np.int32))
        if column == "position":
            return values.astype(np.int64) + int(self._stored_counts.sum())
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files, "name": self.name, "inverse": self.inverse}
