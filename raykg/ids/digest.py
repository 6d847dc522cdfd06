"""Fingerprints of data, by which a saved position recognises the loader that it came from."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray


def digest(*arrays: NDArray[Any] | None) -> str:
    """A short hash of the arrays' shapes, types and contents. Saved loader states hold these, so it must not change."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(b"none" if array is None else f"{array.dtype.str}{array.shape}".encode())
        if array is not None:
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:16]
