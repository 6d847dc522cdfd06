"""A `KGDataset` as an input."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.graph.dataset import KGDataset
from raykg.readers.interface import Ids, Input
from raykg.readers.pieces import open_input


def dataset_input(dataset: KGDataset) -> Input:
    splits = {name: open_input(triples).splits["train"] for name, triples in dataset.triples.items()}
    entities, relations = (
        None if labels is None else partial(_given, labels.to_arrow())
        for labels in (dataset.entity_dict, dataset.relation_dict)
    )
    heads, tails = (_loaders(candidates or {}) for candidates in (dataset.neg_heads, dataset.neg_tails))
    ids = Ids(dataset.n_entity, dataset.n_relation_type, entities, relations, dataset.type_offsets, heads, tails)
    return Input("the dataset", {"train": [], **splits}, ids)


def _loaders(candidates: Mapping[str, NDArray[np.int32]]) -> dict[str, Any]:
    return {name: partial(_given, rows) for name, rows in candidates.items()}


def _given(value: Any) -> Any:
    return value
