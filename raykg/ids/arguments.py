"""Checks on the arrays and dicts that describe a graph's ids, its columns' names and its candidates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.ids.labels import MISSING, Labels

CANDIDATE_COLUMNS = ("neg_heads", "neg_tails")


def named(name: str, value: Any) -> Mapping[str, Any]:
    """Returns `value` once it is seen to be a mapping with str keys."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict keyed by name, not {type(value).__name__}")
    for key in value:
        checks.instance(f"the key {key!r} of {name}", key, str)
    return value


def by_split(name: str, value: Any, sizes: Mapping[str, int]) -> Mapping[str, Any]:
    """Returns `value` once it is seen to be a mapping whose keys are among the splits in `sizes`."""
    for split in named(name, value):
        checks.choice(f"a split of {name}", split, sizes)
    return named(name, value)


def counted_labels(name: str, given: Iterable[str] | None, count_name: str, count: int) -> Labels | None:
    """Returns `given` as labels, of which there must be `count`."""
    if given is None:
        return None
    labels = Labels(given, name)
    if len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} labels, but {count_name} is {count}")
    return labels


def input_rows(name: str, values: ArrayLike, n_triple: int) -> NDArray[np.int64]:
    """Returns one split of `original_triple_ids` as read-only int64 [triple]."""
    rows = np.asarray(values)
    if rows.shape != (n_triple,):
        raise ValueError(f"{name} must have shape [{n_triple}], a row for each triple, not {list(rows.shape)}")
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {rows.dtype}")
    if rows.size and rows.min() < 0:
        raise ValueError(f"{name} holds {rows.min()}, but rows count from 0")
    return checks.private(rows, np.int64)


def checked_candidates(name: str, values: Any, n_row: int, unit: str, n_entity: int) -> NDArray[np.int32]:
    """Returns one row that all share, or one for each of `n_row` triples or queries, which messages call `unit`.

    -1 is padding, and fills the shorter rows up to the longest.
    """
    values = np.asarray(values) if hasattr(values, "to_pylist") else values
    if isinstance(values, (list, tuple)) or getattr(values, "dtype", None) == np.dtype(object):
        values = _padded(name, list(values))  # pandas and Arrow give a column of lists as an array of objects
    rows = checks.ids(name, np.atleast_2d(values), (f"1 or {n_row}", "candidate"), n_entity, padded=True)
    if len(rows) not in (1, n_row):
        raise ValueError(f"{name} must have 1 row, or one for each of {n_row} {unit}, not {len(rows)}")
    if rows.shape[1] == 0:
        raise ValueError(f"{name} must have at least one candidate")
    return rows


def _padded(name: str, rows: list[Any]) -> Any:
    lengths = np.array([len(row) if hasattr(row, "__len__") else -1 for row in rows])
    if (lengths == lengths[:1]).all():
        return rows
    if lengths.min() < 0:
        raise ValueError(f"row {lengths.argmin()} of {name} must be a list of ids, not {rows[lengths.argmin()]!r}")
    joined = np.concatenate([row for row in rows if len(row)])
    padded = np.full((len(rows), lengths.max()), MISSING, np.int32)
    padded[np.arange(lengths.max()) < lengths[:, None]] = checks.ids(name, joined, ("id",), checks.MAX_ID, padded=True)
    return padded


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


RESERVED = frozenset(
    {
        *("head", "relation", "tail", "triple_mask", "triple_idx", "triple_weight", "corrupt_head"),
        *("negative", "negative_mask", "negative_log_prob", "negative_sort_idx"),
        *("shared_negative", "shared_negative_mask", "shared_negative_log_prob"),
        *("n_id", "e_id", "edge_index", "edge_type", "node_mask", "edge_mask"),
        *("num_sampled_nodes", "num_sampled_edges"),
        *("head_index", "tail_index", "negative_index", "shared_negative_index"),
        *("entity", "answer_index"),
        *("position", "side"),  # no fields, but attributes of a batch
    }
)


def checked_name(name: str, kind: str = "an extra column") -> str:
    """Returns `name` if an extra column or a feature may have it, and otherwise raises a `ValueError`."""
    if not checks.instance(f"{kind}'s name", name, str) or name.startswith("_"):
        raise ValueError(f"{kind}'s name must not be empty or start with '_', as {name!r} does; choose another")
    if name in RESERVED:
        raise ValueError(
            f"{kind} cannot be called {name!r}, since batches have a field of that name already; "
            f"choose another, such as 'my_{name}'"
        )
    return name
