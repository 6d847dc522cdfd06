"""The shape of a batch of triples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.caching import cached_property
from raykg.graph.partition import HEAD, TAIL
from raykg.kernels.kernel import Array

# For each corruption scheme, the entities that it replaces, in the order of their triples within a block.
SIDES = {"h": (HEAD,), "t": (TAIL,), "ht": (HEAD, TAIL)}


@dataclass(frozen=True)
class Grid:
    """Each device scores `n_rows` triples a batch: `block_size` from each of the `n_blocks` partitions in its row."""

    n_shard: int
    n_blocks: int
    block_size: int
    scheme: str

    @property
    def n_rows(self) -> int:
        """The triples that one device scores in a batch."""
        return self.n_blocks * self.block_size

    @property
    def sides(self) -> tuple[int, ...]:
        """The entities, HEAD or TAIL, that the corruption scheme replaces."""
        return SIDES[self.scheme]

    @cached_property
    def side_of_row(self) -> Array:
        """int32 [row]: which of `sides` is replaced in that row's triple."""
        block = np.repeat(np.arange(len(self.sides), dtype=np.int32), self.block_size // len(self.sides))
        return np.tile(block, self.n_blocks)

    def rows(self, block: int, side: int) -> range:
        """The rows of a block in which `sides[side]` is replaced."""
        size = self.block_size // len(self.sides)
        first = block * self.block_size + side * size
        return range(first, first + size)

    def negative_rows(self, flat: bool) -> int:
        """Rows of negatives on a device: one a side if its triples share them, else one a triple."""
        return len(self.sides) if flat else self.n_rows


def as_slice(indices: range) -> slice:
    """The same consecutive indices as a slice, with which NumPy gives a view and not a copy."""
    return slice(indices.start, indices.stop)
