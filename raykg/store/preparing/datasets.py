"""A `KGDataset` as an input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.graph.dataset import KGDataset
from raykg.readers.interface import PIECE_BYTES, ROLES
from raykg.readers.pieces import Ids, Input, Piece, Skipped

_NAME = "the dataset"
_PIECE_ROWS = PIECE_BYTES // 12


@dataclass(frozen=True, eq=False)
class _Rows(Piece):
    triples: NDArray[np.int32]

    @property
    def name(self) -> str:
        return _NAME

    @property
    def n_bytes(self) -> int:
        return self.triples.nbytes

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        yield pa.table(list(self.triples.T), names=ROLES)


def dataset_input(dataset: KGDataset) -> Input:
    splits = {
        name: [_Rows(triples[first : first + _PIECE_ROWS]) for first in range(0, len(triples), _PIECE_ROWS)]
        for name, triples in dataset.triples.items()
    }
    entities, relations = (
        None if labels is None else partial(_given, labels.to_arrow())
        for labels in (dataset.entity_dict, dataset.relation_dict)
    )
    heads, tails = (_loaders(candidates or {}) for candidates in (dataset.neg_heads, dataset.neg_tails))
    ids = Ids(dataset.n_entity, dataset.n_relation_type, entities, relations, dataset.type_offsets, heads, tails)
    return Input(_NAME, {"train": [], **splits}, ids)


def _loaders(candidates: Mapping[str, NDArray[np.int32]]) -> dict[str, Any]:
    return {name: partial(_given, rows) for name, rows in candidates.items()}


def _given(value: Any) -> Any:
    return value
