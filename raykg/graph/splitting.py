"""Random splits of a set of triples."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.readers.interface import PARTS


def checked_shares(split: Sequence[float]) -> list[float]:
    if np.shape(split) != (3,):
        raise ValueError(f"split must be three shares, for train, valid and test, not {split!r}")
    shares = [checks.number(f"split's {part} share", share, maximum=1.0) for part, share in zip(PARTS, split)]
    if not math.isclose(sum(shares), 1.0, abs_tol=1e-6):
        raise ValueError(f"split must add up to 1, but {split!r} adds up to {sum(shares):g}")
    if not shares[0]:
        raise ValueError(f"split={split!r} leaves no training triples")
    return shares


def split_rows(n_row: int, split: Sequence[float], seed: int) -> dict[str, NDArray[np.int64]]:
    """Deals rows to train, valid and test in the shares `split`. Each gets int64 [triple], ascending."""
    shares = checked_shares(split)
    ends = np.rint(np.cumsum(shares[:2]) / sum(shares) * n_row).astype(np.int64)
    if ends[0] == 0:
        raise ValueError(f"split={split!r} leaves no training triples out of {n_row}")
    order = np.random.default_rng(checks.integer("seed", seed)).permutation(n_row)
    return {part: np.sort(rows) for part, rows in zip(PARTS, np.split(order, ends))}
