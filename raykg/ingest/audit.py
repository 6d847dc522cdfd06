"""Duplicates, unseen entities and leakage between splits: legal in a graph, but they colour a model's scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.ids.hashing import bits

Triples = NDArray[np.int32]


def audit(triples: Mapping[str, Triples], n_entity: int, n_relation: int) -> dict[str, dict[str, int]]:
    """Returns what `KGDataset.audit` does for a graph without extra columns."""
    train = triples.get("train", np.empty((0, 3), np.int32))
    others = {part: split for part, split in triples.items() if part != "train"}
    mirrors = [split[:, ::-1] for split in others.values()]
    train_keys, *keys = _keys([train, *others.values(), *mirrors], n_entity, n_relation)
    train_keys.sort()
    seen_entities, seen_relations = np.zeros(n_entity, bool), np.zeros(n_relation, bool)
    if others:
        seen_entities[train[:, ::2]] = seen_relations[train[:, 1]] = True

    found = {"train": {"duplicates": _n_repeats(train_keys)}}
    for (part, split), own, mirrored in zip(others.items(), keys, keys[len(others) :]):
        found[part] = {
            "duplicates": _n_repeats(np.sort(own)),
            "unseen_entities": _n_unseen(split[:, ::2], seen_entities),
            "unseen_relations": _n_unseen(split[:, 1], seen_relations),
            "in_train": _n_among(own, train_keys),
            "mirror_in_train": _n_among(mirrored, train_keys),
        }
    return {part: found[part] for part in triples}


def first_rows(
    triples: Triples, n_entity: int, n_relation: int, columns: Sequence[NDArray[Any]] = ()
) -> NDArray[np.int64]:
    """Returns the row at which each distinct triple first occurs, ascending. Triples may also differ in `columns`."""
    (keys,) = _keys([triples], n_entity, n_relation)
    for values in columns:
        keys = np.unique(keys, return_inverse=True)[1] * len(keys) + np.unique(bits(values), return_inverse=True)[1]
    return np.sort(np.unique(keys, return_index=True)[1])


def _keys(arrays: list[Triples], n_entity: int, n_relation: int) -> list[NDArray[np.int64]]:
    """For each array, a number for each triple, which equal triples share and no others."""
    head, relation, tail = np.concatenate(arrays).T
    pairs = head.astype(np.int64) * n_relation + relation
    if n_entity * n_relation * n_entity > np.iinfo(np.int64).max:
        pairs = np.unique(pairs, return_inverse=True)[1]
    return np.split(pairs * n_entity + tail, np.cumsum([len(array) for array in arrays[:-1]], dtype=np.int64))


def _n_repeats(ascending: NDArray[np.int64]) -> int:
    return int(np.count_nonzero(ascending[1:] == ascending[:-1]))


def _n_unseen(ids: NDArray[np.int32], seen: NDArray[np.bool_]) -> int:
    return len(np.unique(ids[~seen[ids]]))


def _n_among(keys: NDArray[np.int64], ascending: NDArray[np.int64]) -> int:
    return int(np.count_nonzero(np.searchsorted(ascending, keys, "right") - np.searchsorted(ascending, keys, "left")))
