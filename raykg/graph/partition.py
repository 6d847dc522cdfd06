"""One shard's share of a set of triples: all that its actor holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg.checks import frozen
from raykg.graph.deferred import MaybeDeferred, opened

HEAD, RELATION, TAIL = 0, 1, 2

# For each partition mode, the columns whose shards choose a triple's partition. They hold local ids.
LOCAL_COLUMNS = {"ht_shardpair": (HEAD, TAIL), "h_shard": (HEAD,), "t_shard": (TAIL,)}


def sizes_around(counts: NDArray[np.int64], shard: int, kept: int) -> NDArray[np.int64]:
    """Of [head shard, tail shard], the blocks whose `kept` entity, HEAD or TAIL, is on `shard`."""
    return np.asarray(counts[shard] if kept == HEAD else counts[:, shard])


class Guests(NamedTuple):
    """The triples that keep an entity of one shard but are scored elsewhere, in a mode without blocks."""

    rows: NDArray[np.int64]
    """Ascending: their rows in the whole set."""
    triples: NDArray[np.int32]
    """[triple, 3], in which the kept entity is local."""


class Partition:
    """The triples around shard s, as int32 [triple, 3] with the ids of `PartitionedTripleSet.triples`.

    The *row* is what device s scores: blocks (s, 0), (s, 1) and so on, or partition s in a mode without blocks. The
    *column* is blocks (0, s), (1, s) and so on, whose tails device s supplies. `counts` is the set's `triple_counts`.
    """

    def __init__(
        self,
        shard: int,
        mode: str,
        counts: NDArray[np.int64],
        row: NDArray[np.int32],
        column: Sequence[MaybeDeferred[NDArray[np.int32]]],
    ) -> None:
        self.shard, self.mode, self.counts = shard, mode, counts
        self.row = frozen(row)
        self._column_parts = list(column)

    @cached_property
    def column(self) -> NDArray[np.int32]:
        return self._joined_column()

    def _joined_column(self) -> NDArray[np.int32]:
        parts = opened(self._column_parts)
        return frozen(parts[0] if len(parts) == 1 else np.concatenate([self.row[:0], *parts]))

    @property
    def nbytes(self) -> int:
        return self.row.nbytes + sum(part.nbytes for part in self._column_parts)

    def around(self, kept: int) -> NDArray[np.int32]:
        """Every triple whose `kept` entity, HEAD or TAIL, is on this shard. The mode must make that column local."""
        return self.row if kept == LOCAL_COLUMNS[self.mode][0] else self.column

    def far_ends(self, kept: int, entities: NDArray[np.int32]) -> NDArray[np.int32]:
        """Global ids of the other entity of each triple `around(kept)`, given `shard_and_idx_to_entity`."""
        far = self.around(kept)[:, TAIL - kept]
        if self.mode != "ht_shardpair":
            return far
        counts = self.block_sizes(kept)
        return entities[np.repeat(np.arange(len(counts), dtype=np.int32), counts), far]

    def block_sizes(self, kept: int) -> NDArray[np.int64]:
        """[shard]: how many of the triples `around(kept)` have their other entity there. For `ht_shardpair` only."""
        return sizes_around(self.counts, self.shard, kept)

    def __reduce__(self) -> tuple[Any, ...]:
        # The column travels in one piece, so that an actor maps it from the object store and need not copy it.
        return Partition, (self.shard, self.mode, self.counts, self.row, [self._joined_column()])
