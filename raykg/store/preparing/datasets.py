"""A dataset, in memory or saved, as an input. Its columns hold ids already, and its vocabulary has their labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from raykg.graph.dataset import KGDataset
from raykg.graph.saved import SavedDataset
from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.vocabulary import ENTITIES, RELATIONS, Vocabulary, constant
from raykg.readers.interface import ROLES, Ids, Input, Piece, Skipped, extra_column, row_runs


@dataclass(frozen=True, eq=False)
class _Rows(Piece):
    """Some triples and their extra columns, all checked already."""

    load: Callable[[], Columns]

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        columns = dict(self.load())
        yield pa.table({**dict(zip(ROLES, columns.pop("triples").T)), **columns})


def dataset_input(dataset: KGDataset) -> Input:
    """Cuts a dataset in memory into pieces."""
    splits = {}
    for name, triples in dataset.triples.items():
        columns = {"triples": triples, **{extra_column(key): values for key, values in dataset.extra[name].items()}}
        runs = row_runs(len(triples), _n_bytes(columns))
        parts = [{key: values[run.start : run.stop] for key, values in columns.items()} for run in runs if run]
        splits[name] = [_Rows(f"the {name} data", _n_bytes(part), constant(part)) for part in parts]
    sides = dataset.neg_heads or {}, dataset.neg_tails or {}
    candidates = [{name: constant(rows) for name, rows in side.items()} for side in sides]
    return _input("the dataset", dataset.vocabulary, list(dataset.extra_dtypes), splits, candidates)


def saved_input(saved: SavedDataset) -> Input:
    """Makes a piece of each row group of a saved dataset, so that no process holds it all."""
    extra, files = saved.index["extra"], saved.index["splits"]
    splits = {
        name: [
            _Rows(saved.name, size * (12 + 8 * len(extra)), partial(saved.rows, name, group))
            for group, size in enumerate(saved.group_sizes(name))
        ]
        for name in files
    }
    candidates = [
        {name: partial(saved.array, name, side) for name in files if side in files[name]} for side in CANDIDATE_COLUMNS
    ]
    return _input(saved.name, saved.vocabulary, extra, splits, candidates)


def _input(
    name: str,
    vocabulary: Vocabulary,
    extra: Sequence[str],
    splits: Mapping[str, Sequence[Piece]],
    candidates: Sequence[Mapping[str, Callable[[], Any]]],
) -> Input:
    n_entity, n_relation = (vocabulary.spaces[kind].size for kind in (ENTITIES, RELATIONS))
    ids = Ids(n_entity, n_relation, neg_heads=candidates[0], neg_tails=candidates[1])
    return Input(name, splits if "train" in splits else {"train": [], **splits}, ids, extra=tuple(extra))


def _n_bytes(columns: Columns) -> int:
    return sum(values.nbytes for values in columns.values())
