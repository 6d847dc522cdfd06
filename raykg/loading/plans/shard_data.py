"""What a sampler sends one shard's worker, beyond the partition that the actor holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raykg.graph.partition import Guests, Partition
from raykg.kernels.kernel import Array


class ShardData(NamedTuple):
    """Arrays with a row for each triple end with one more, which stands in for NO_TRIPLE."""

    weights: Array | None
    about: Mapping[int, Array]
    """The negative sampler's data, [triple, side, ...], for the triples that have HEAD, or TAIL, on this shard."""
    known: Sequence[Partition | None]
    guests: Guests | None


def with_stand_in(array: Array, value: int) -> Array:
    return np.concatenate([array, np.full((1, *array.shape[1:]), value, array.dtype)])


def side_by_side(sides: Sequence[Array], stand_in: int) -> Array:
    """Each side's [triple, ...] as one `ShardData.about`."""
    return with_stand_in(np.stack(sides, axis=1), stand_in)


def about_rows(about: Array, rows: Array, sides: Array | int) -> Array:
    """`about[rows, sides]`, in one pass."""
    places = rows.astype(np.int64) * about.shape[1] + sides
    return np.asarray(about.reshape(-1, *about.shape[2:]).take(places, axis=0))
