"""One shard's share of a set of triples, and the way from its local ids back to global ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen

HEAD, RELATION, TAIL = 0, 1, 2
TRIPLE_BYTES = 12

# For each partition mode, the columns whose shards choose a triple's partition. They hold local ids.
LOCAL_COLUMNS = {"ht_shardpair": (HEAD, TAIL), "h_shard": (HEAD,), "t_shard": (TAIL,)}


def other_end(end: int) -> int:
    """TAIL for HEAD, and HEAD for TAIL."""
    return HEAD + TAIL - end


def global_ids(entities: NDArray[np.int32], shards: Any, local: NDArray[Any]) -> NDArray[np.int32]:
    """The global ids of `local` ids on `shards`, which is one shard or an array that broadcasts to them.

    `entities` is the sharding's `shard_and_idx_to_entity`.
    """
    if not np.ndim(shards):
        return np.asarray(entities[shards].take(local))
    return np.asarray(entities.take(local + np.asarray(shards, np.int64) * entities.shape[1]))


def sizes_around(counts: NDArray[np.int64], shard: int, kept: int) -> NDArray[np.int64]:
    """Of [head shard, tail shard], the blocks whose `kept` entity, HEAD or TAIL, is on `shard`."""
    return np.asarray(counts[shard] if kept == HEAD else counts[:, shard])


class Partition(ABC):
    """The triples around shard s, as int32 [triple, 3] with the ids of `PartitionedTripleSet.triples`.

    The *row* is what device s scores: blocks (s, 0), (s, 1) and so on, or partition s in a mode without blocks. The
    *column* is blocks (0, s), (1, s) and so on, whose tails device s supplies. `counts` is the set's `triple_counts`.
    """

    def __init__(self, shard: int, mode: str, counts: NDArray[np.int64]) -> None:
        self.shard, self.mode, self.counts = shard, mode, counts

    @abstractmethod
    def _read(self, kept: int) -> NDArray[np.int32]:
        """The triples whose `kept` entity is on this shard."""

    @cached_property
    def row(self) -> NDArray[np.int32]:
        """The triples that this shard scores."""
        return frozen(self._read(LOCAL_COLUMNS[self.mode][0]))

    @cached_property
    def column(self) -> NDArray[np.int32]:
        """The triples whose tail is on this shard. For `ht_shardpair` only."""
        return frozen(self._read(TAIL))

    @property
    def has_blocks(self) -> bool:
        """Whether the triples are also ordered by their tail's shard, and both entities have local ids."""
        return self.mode == "ht_shardpair"

    @property
    def nbytes(self) -> int:
        """The size of the row and the column together."""
        in_column = self.counts[:, self.shard].sum() if self.has_blocks else 0
        return int(self.counts[self.shard].sum() + in_column) * TRIPLE_BYTES

    def around(self, kept: int) -> NDArray[np.int32]:
        """Every triple whose `kept` entity, HEAD or TAIL, is on this shard. The mode must make that column local."""
        return self.row if kept == LOCAL_COLUMNS[self.mode][0] else self.column

    def block_sizes(self, kept: int) -> NDArray[np.int64]:
        """[shard]: how many of the triples `around(kept)` have their other entity there. For `ht_shardpair` only."""
        return sizes_around(self.counts, self.shard, kept)

    def far_ends(self, kept: int, entities: NDArray[np.int32]) -> NDArray[np.int32]:
        """The global id of the other entity of each triple `around(kept)`, given `shard_and_idx_to_entity`."""
        far = self.around(kept)[:, other_end(kept)]
        if not self.has_blocks:
            return far
        blocks = np.split(far, self.block_sizes(kept).cumsum()[:-1])
        return np.concatenate([global_ids(entities, shard, block) for shard, block in enumerate(blocks)])

    def global_triples(self, entities: NDArray[np.int32], rows: NDArray[Any] | None = None) -> NDArray[np.int32]:
        """[..., 3]: the row's triples, or those numbered `rows` in it, in global ids."""
        near = LOCAL_COLUMNS[self.mode][0]
        triples = self.row.copy() if rows is None else self.row[rows]
        triples[..., near] = global_ids(entities, self.shard, triples[..., near])
        if rows is None:
            triples[:, other_end(near)] = self.far_ends(near, entities)
        elif self.has_blocks:
            blocks = np.searchsorted(self.counts[self.shard].cumsum(), rows, side="right")
            triples[..., TAIL] = global_ids(entities, blocks, triples[..., TAIL])
        return triples


class PartitionInMemory(Partition):
    """Its row, and the blocks of its column, are views of the whole set's triples."""

    def __init__(
        self,
        shard: int,
        mode: str,
        counts: NDArray[np.int64],
        row: NDArray[np.int32],
        column_blocks: Sequence[NDArray[np.int32]],
    ) -> None:
        super().__init__(shard, mode, counts)
        self._row, self._column_blocks = row, column_blocks

    def _read(self, kept: int) -> NDArray[np.int32]:
        if kept == LOCAL_COLUMNS[self.mode][0]:
            return self._row
        blocks = self._column_blocks
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        # The column travels in one piece, so that an actor maps it from the object store and need not copy it.
        column = [self._read(TAIL)] if self.has_blocks else []
        return PartitionInMemory, (self.shard, self.mode, self.counts, self._row, column)
