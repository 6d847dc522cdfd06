"""Noticing a sharding whose seed suits a graph badly.

Ids are often shuffled by `default_rng(seed).permutation`. `Sharding.create` makes the same shuffle from the same seed,
and so deals the entities in the order that they had before, in which hubs or communities may stand together.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.ids.sharding import Sharding

_MUCH_PADDING = 0.25
_SAMPLE_SIZE = 50_000
_OTHER_DEALS = 30
_MARGIN = 1.25  # by which the largest block must exceed the largest of any other deal


def check_seed(sharding: Sharding, triples: NDArray[np.int32], counts: Any) -> None:
    """Warns the caller's caller if the sharding's seed is why these triples have such uneven partition `counts`."""
    if sharding.seed is None or not is_uneven(counts):
        return
    if is_worse_than_chance(triples, sharding.entity_to_shard, sharding.n_shard):
        warn_of_seed(sharding.seed, counts, stacklevel=3)


def is_uneven(counts: Any) -> bool:
    """Whether partitions of these sizes need so much padding that the cause is worth looking for."""
    return bool(np.mean(counts) < (1 - _MUCH_PADDING) * np.max(counts))


def is_worse_than_chance(triples: NDArray[np.int32], entity_to_shard: NDArray[np.int32], n_shard: int) -> bool:
    """Whether random shardings all spread a sample of these triples much more evenly. A hub is bad for any of them."""
    rng = np.random.default_rng([*b"balance"])  # not a seed that ids are likely to have been shuffled with
    if len(triples) > _SAMPLE_SIZE:
        triples = triples[rng.integers(len(triples), size=_SAMPLE_SIZE)]
    entities, places = np.unique(triples[:, ::2].ravel(), return_inverse=True)

    def largest_block(shards: NDArray[Any]) -> int:
        blocks = shards[places[::2]] * n_shard + shards[places[1::2]]
        return int(np.unique(blocks, return_counts=True)[1].max())

    own = largest_block(entity_to_shard[entities])
    others = (largest_block(rng.integers(n_shard, size=len(entities))) for _ in range(_OTHER_DEALS))
    return all(own > _MARGIN * other for other in others)


def warn_of_seed(seed: int, counts: Any, stacklevel: int) -> None:
    """Blames `seed` for partitions of these sizes."""
    warnings.warn(
        f"the sharding's seed {seed} gives very uneven partitions: {1 - np.mean(counts) / np.max(counts):.0%} of an "
        "epoch would be padding, far more than with other seeds. That happens when the entity ids were shuffled "
        f"with seed {seed} too; give the sharding another seed",
        stacklevel=stacklevel + 1,
    )
