"""Checks on the arguments of `KGDataset` that are dicts or labels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg import checks
from raykg.graph.labels import Labels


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
