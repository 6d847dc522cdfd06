"""Candidates: the entities that evaluation ranks a true head or tail against, as int32 [1 or triple, candidate]."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks


def checked_candidates(name: str, values: Any, n_row: int, unit: str, n_entity: int) -> NDArray[np.int32]:
    """Returns one row that all share, or one for each of `n_row` triples or queries, which messages call `unit`."""
    if isinstance(values, (list, tuple)) or getattr(values, "dtype", None) == np.dtype(object):
        values = list(values)  # pandas and Arrow give a column of lists as an array of objects
        lengths = {len(row) if hasattr(row, "__len__") else 1 for row in values}
        if len(lengths) > 1:
            raise ValueError(
                f"{name} must have equally many candidates in every row, not from {min(lengths)} to {max(lengths)}; "
                "cut or fill the rows to one length"
            )
    rows = checks.ids(name, np.atleast_2d(values), (f"1 or {n_row}", "candidate"), n_entity)
    if len(rows) not in (1, n_row):
        raise ValueError(f"{name} must have 1 row, or one for each of {n_row} {unit}, not {len(rows)}")
    if rows.shape[1] == 0:
        raise ValueError(f"{name} must have at least one candidate")
    return rows


def check_invertible(n_relation_type: int, n_head_candidates: int | None, n_tail_candidates: int | None) -> None:
    """Raises a `ValueError` unless a split with these numbers of candidates can have inverse triples."""
    checks.integer("n_relation_type, with inverse triples,", n_relation_type, maximum=2**30)
    if n_head_candidates != n_tail_candidates:
        raise ValueError(
            "an inverse triple swaps head and tail candidates, so add_inverse_triples needs both neg_heads and "
            "neg_tails for this split, with equally many candidates, or neither"
        )


def with_inverses(
    heads: NDArray[np.int32] | None, tails: NDArray[np.int32] | None, n_triple: int
) -> tuple[NDArray[np.int32] | None, NDArray[np.int32] | None]:
    """Returns the head and tail candidates of the triples and then of their inverses, which swap the two."""
    if heads is None or tails is None:
        return None, None
    heads, tails = (np.broadcast_to(rows, (n_triple, rows.shape[1])) for rows in (heads, tails))
    return np.concatenate([heads, tails]), np.concatenate([tails, heads])
