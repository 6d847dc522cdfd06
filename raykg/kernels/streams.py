"""Random streams that can be read at any place, in any order.

A stream is (key, place, batch, step). Its word w is word `w % 4` of Philox at the counter (w // 4, place, batch, step).
Saved positions rely on these definitions: any change to what is drawn needs a new STREAM_VERSION.
"""

from __future__ import annotations

import hashlib
from typing import Tuple

import numpy as np

from raykg.kernels.kernel import Array, inline, kernel, prepare_to_write
from raykg.kernels.philox import TILE, philox_tile, scaled_tile

STREAM_VERSION = 1

Stream = Tuple[int, int, int, int]

_CHUNK = 4 * TILE  # words made at a time: few enough that storing the draws overlaps with making the next ones
_RETRY_KEY_STEP = 0x2545F4914F6CDD1D


def derive_key(purpose: str, *numbers: int) -> int:
    """A signed 64-bit hash of the whole tuple, so that no two seeds, epochs or purposes share a stream."""
    text = ",".join([purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


@inline
def new_scratch() -> Array:
    """Room for the words that `draw` works on."""
    return np.empty(_CHUNK + TILE, np.uint32)


@inline
def fill_words(words: Array, n_words: int, stream: Stream, first_counter: int) -> None:
    """Writes at least `n_words`, in whole tiles."""
    key, place, batch, step = stream
    for at in range(0, n_words, TILE):
        philox_tile(np.int64(words.ctypes.data) + 4 * at, key, first_counter + at // 4, place, batch, step)


@kernel
def draw(out: Array, stream: Stream, first: int, width: int, lows: Array, counts: Array, scratch: Array) -> None:
    """Fills contiguous int32 `out` with a stream's draws from number `first` on, exactly uniformly.

    `out` is rows of `width` draws, and row i's are from `lows[i]` to below `lows[i] + counts[i]`. A count of 0 gives
    the low end. Draw d scales word d by Lemire's method, so it does not depend on where the reading starts.
    """
    done, row, row_end = 0, 0, width
    key, place, batch, step = stream
    address = np.int64(out.ctypes.data)
    while done < len(out):
        word = (first + done) & 3
        if word == 0 and row_end - done >= TILE:
            # Whole tiles of one row go straight to `out`, up to the first that has a rejected word.
            low, count = np.uint32(lows[row]), np.uint32(counts[row])
            unfair = unfair_below(count)
            while row_end - done >= TILE and scaled_tile(
                address + 4 * done, key, (first + done) >> 2, place, batch, step, low, count, unfair
            ):
                prepare_to_write(address + 4 * done, 4 * TILE)
                done += TILE
            if done == row_end:
                row, row_end = row + 1, row_end + width
                continue
        chunk_end = min(done + _CHUNK - word, len(out))
        fill_words(scratch, word + chunk_end - done, stream, (first + done) >> 2)
        while done < chunk_end:
            n = min(chunk_end, row_end) - done
            low, count = np.uint32(lows[row]), np.uint32(counts[row])
            least = np.uint32(0xFFFFFFFF)
            for i in range(n):
                bits = scratch[np.uint64(word + i)]
                out[np.uint64(done + i)] = low + _scale(bits, count)
                least = min(least, np.uint32(bits * count))
            if least < count and least < unfair_below(count):
                for i in range(n):
                    if np.uint32(scratch[word + i] * count) < unfair_below(count):
                        out[done + i] = low + _redraw(stream, first + done + i, count, scratch)
            done, word = done + n, word + n
            if done == row_end:
                row, row_end = row + 1, row_end + width


@inline
def _scale(bits: np.uint32, count: np.uint32) -> np.uint32:
    return np.uint32((np.uint64(bits) * np.uint64(count)) >> np.uint64(32))


@inline
def unfair_below(count: int | np.uint32) -> np.uint32:
    """A word is rejected if the low half of its product with `count` is below this, which is `2**32 % count`."""
    return np.uint32(np.uint32((1 << 32) - np.int64(count)) % np.uint32(count))  # a 32-bit division is quicker


@kernel
def _redraw(stream: Stream, number: int, count: np.uint32, scratch: Array) -> np.uint32:
    """A rejected draw takes the first word at the counter `number`, under one further key after another."""
    key, place, batch, step = stream
    while True:
        key = int(np.int64(np.uint64(key) + np.uint64(_RETRY_KEY_STEP)))
        philox_tile(np.int64(scratch.ctypes.data) + 4 * _CHUNK, key, number, place, batch, step)
        if np.uint32(scratch[_CHUNK] * count) >= unfair_below(count):
            return _scale(scratch[_CHUNK], count)
