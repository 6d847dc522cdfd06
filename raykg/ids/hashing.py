"""Hashes that are the same in every process: of each row of a column, and of whole arrays for a fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa


def digest(*arrays: NDArray[Any] | None) -> str:
    """A short hash of the arrays' shapes, types and contents. Saved loader states hold these, so it must not change."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(b"none" if array is None else f"{array.dtype.str}{array.shape}".encode())
        if array is not None:
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:16]


_WORD, _ROWS_IN_CACHE = 8, 1 << 15
_FIRST_BYTES = np.array([2 ** (8 * n) - 1 for n in range(_WORD + 1)], np.uint64)


def mix(values: NDArray[Any]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64, a bijection on 64 bits. Seeded splits depend on it, so it must not change."""
    mixed = values.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_triples(triples: NDArray[np.int32], seed: int = 0) -> NDArray[np.uint64]:
    """Returns a hash for each of int32 [triple, 3]. Seeded splits depend on it, so it must not change."""
    head, relation, tail = triples.T
    return mix(seeded_hash(head.astype(np.int64) << 32 | relation, seed) ^ tail.astype(np.uint64))


def seeded_hash(keys: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """Returns a hash for each key. Seeded splits depend on it, so it must not change."""
    return mix(keys.view(np.uint64) ^ np.random.SeedSequence(seed).generate_state(1, np.uint64))


def pair_keys(triples: NDArray[np.int32]) -> NDArray[np.int64]:
    """Returns a number for each of int32 [triple, 3], which is the same for all triples between two entities."""
    heads, tails = triples[:, 0], triples[:, 2]
    keys: NDArray[np.int64] = np.minimum(heads, tails).astype(np.int64) << 32 | np.maximum(heads, tails)
    return keys


def bits(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Returns numbers that are equal exactly where a column's values are, taking NaN to equal NaN."""
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    return np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)  # -0.0 + 0.0 is 0.0


def hash_labels(labels: pa.StringArray | pa.LargeStringArray) -> NDArray[np.uint64]:
    """Returns a hash for each label. Each round takes eight bytes from every label that has some left."""
    if not len(labels):
        return np.empty(0, np.uint64)
    wide = labels.cast("large_string")
    offsets = np.frombuffer(wide.buffers()[1], np.int64, len(wide) + 1, wide.offset * 8)
    text = np.frombuffer(wide.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    word_at = np.ndarray(len(text) + 1, "<u8", np.append(text, np.zeros(_WORD, np.uint8)), strides=(1,))
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes, rows, state = np.empty(len(labels), np.uint64), np.arange(len(labels)), left.astype(np.uint64)
    while len(rows):
        state = mix(state ^ word_at[starts] & _FIRST_BYTES.take(left, mode="clip"))
        starts, left = starts + _WORD, left - _WORD
        if left.min() <= 0:
            hashes[rows] = state
            longer = left > 0
            rows, state, starts, left = rows[longer], state[longer], starts[longer], left[longer]
    return hashes


def cached_runs(n_row: int) -> Iterator[slice]:
    """Cuts rows into runs whose temporary arrays stay in the processor's cache."""
    return (slice(start, start + _ROWS_IN_CACHE) for start in range(0, n_row, _ROWS_IN_CACHE))


def spread(hashes: NDArray[np.uint64], n_slices: int) -> NDArray[np.int64]:
    """Turns hashes into numbers that are spread evenly from 0 to below `n_slices`."""
    return ((hashes >> np.uint64(32)).view(np.int64) * n_slices) >> 32
