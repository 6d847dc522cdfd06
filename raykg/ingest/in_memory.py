"""Reads all the pieces of an input into this process, and applies the rules of `KGDataset.read` to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.arguments import CANDIDATE_COLUMNS, checked_candidates, checked_name
from raykg.ids.arrays import Columns
from raykg.ids.columns import ColumnOptions, encode_column
from raykg.ids.labels import find
from raykg.ids.numbering import encode
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, IdSpace, Vocabulary, constant
from raykg.ingest import date_columns, growth
from raykg.ingest.audit import first_rows
from raykg.ingest.splitting import check_all_train, deal, lowest_draws
from raykg.readers.inputs import open_input
from raykg.readers.interface import NODE_ROLES, PARTS, ROLES, TYPE_ROLES, Ids, Input, Piece, Skipped, extra_column

ORIGINAL_IDS = "original_triple_ids"


@dataclass(frozen=True)
class Contents:
    """All of a dataset, with whatever belongs to a triple in one place, so that it follows the triple."""

    vocabulary: Vocabulary
    extra: Sequence[str]
    """The names of the extra columns."""
    splits: Mapping[str, Columns]
    """For each split, arrays with a row for each triple: "triples", the `extra_column` of each name, and perhaps
    "neg_heads", "neg_tails" and `ORIGINAL_IDS`."""
    shared_candidates: Mapping[str, Columns]
    """For some splits, the "neg_heads" or "neg_tails" that all their triples share, as int32 [1, candidate]."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, extra: Sequence[str], splits: Mapping[str, Columns]) -> Contents:
        """As the constructor, but `splits` may also hold candidates that are shared."""
        shared = {
            split: {name: rows[name] for name in CANDIDATE_COLUMNS if len(rows.get(name, ())) == 1}
            for split, rows in splits.items()
        }
        own = {
            split: {name: values for name, values in rows.items() if name not in shared[split]}
            for split, rows in splits.items()
        }
        return cls(vocabulary, extra, own, shared)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of triples in each split."""
        return {split: len(rows["triples"]) for split, rows in self.splits.items()}

    def by_split(self, column: str) -> Columns:
        """Returns one column or side of candidates, for each split that has it."""
        every = {split: {**rows, **self.shared_candidates.get(split, {})} for split, rows in self.splits.items()}
        return {split: columns[column] for split, columns in every.items() if column in columns}

    def with_dates(
        self, source: str | None, old: Vocabulary | None, options: ColumnOptions
    ) -> tuple[Contents, Vocabulary | None]:
        """Numbers dates by instant, and returns `old` with its dates written alike. See `dated_columns`."""
        columns = date_columns.dated_columns(source, self.extra, self.vocabulary, old, options)
        own, old = date_columns.with_spaces(self.vocabulary, old, columns)
        tables = {column: dated.table for column, dated in columns.items()}
        splits = {split: date_columns.by_instant(rows, tables) for split, rows in self.splits.items()}
        return replace(self, vocabulary=own, splits=splits), old

    def with_ids_of(self, old: Vocabulary, unknown: str) -> Contents:
        """Returns the same graph in the ids of `old`. `unknown` says what to do about labels that it lacks."""
        own = self.vocabulary
        matches = {
            kind: [constant(find(load(), old.spaces[kind].load().combine_chunks())) for load in own.spaces[kind].parts]
            for kind in growth.shared_kinds(old, own, self.extra)
        }
        vocabulary, tables = growth.grown(old, own, matches, unknown)
        splits = {split: growth.renumbered(rows, tables) for split, rows in self.splits.items()}
        shared = {
            split: {side: growth.renumbered_candidates(row, tables[ENTITIES]) for side, row in sides.items()}
            for split, sides in self.shared_candidates.items()
        }
        return Contents(vocabulary, self.extra, splits, shared)

    def without_duplicates(self) -> Contents:
        """Keeps only the first, within each split, of triples that are equal in every extra column too."""
        splits = {}
        for split, rows in self.splits.items():
            columns = [rows[extra_column(name)] for name in self.extra]
            splits[split] = _take(rows, first_rows(rows["triples"], *self._counts, columns))
        return replace(self, splits=splits)

    def split_at_random(self, shares: Sequence[float], seed: int) -> Contents:
        """Deals the train split, which must have all the triples, to train, valid and test."""
        filled = [split for split, size in self.sizes.items() if size]
        check_all_train(filled, any(map(self.by_split, CANDIDATE_COLUMNS)))
        rows = self.splits["train"]
        parts = deal(rows["triples"], lowest_draws([rows["triples"]], *self._counts, seed), shares, seed)
        return self.dealt({split: np.flatnonzero(parts == part) for part, split in enumerate(PARTS)})

    def dealt(self, places: Mapping[str, NDArray[np.int64]]) -> Contents:
        """Replaces the splits with new ones, each of which has the rows of train at its `places`."""
        rows = self.splits["train"]
        return replace(self, splits={split: {**_take(rows, its), ORIGINAL_IDS: its} for split, its in places.items()})

    def arguments(self) -> dict[str, Any]:
        """Returns the keywords with which `KGDataset` makes a dataset of this."""
        entities, relations = (self.vocabulary.spaces[kind] for kind in (ENTITIES, RELATIONS))
        types = self.vocabulary.load_types()
        is_scattered = types is not None and types.offsets is None
        return {
            "n_entity": entities.size,
            "n_relation_type": relations.size,
            "triples": self.by_split("triples"),
            **{column: self.by_split(column) or None for column in (ORIGINAL_IDS, *CANDIDATE_COLUMNS)},
            "entity_dict": entities.labels(),
            "relation_dict": relations.labels(),
            "type_offsets": types and types.offsets,
            "entity_types": types and types.scattered,
            "type_dict": types and types.names if is_scattered else None,
            "extra": {
                split: {name: rows[extra_column(name)] for name in self.extra} for split, rows in self.splits.items()
            },
            "extra_dict": self.vocabulary.extra_dict(self.extra),
        }

    @property
    def _counts(self) -> tuple[int, int]:
        return self.vocabulary.spaces[ENTITIES].size, self.vocabulary.spaces[RELATIONS].size


def _take(rows: Columns, places: NDArray[np.int64]) -> Columns:
    return {column: values.take(places, axis=0) for column, values in rows.items()}


def open_checked(source: Any, options: Mapping[str, Any]) -> Input:
    """Opens an input with the readers' options, and refuses a name that an extra column may not have."""
    opened = open_input(source, **{name: value for name, value in options.items() if name not in ColumnOptions._fields})
    for name in opened.extra:
        checked_name(name)
    return opened


def assemble(opened: Input, skipped: Skipped, options: ColumnOptions, old: Vocabulary | None = None) -> Contents:
    """Reads an input, and numbers it by itself. What reading leaves out is added to `skipped`.

    If the graph is to take the ids of `old`, its columns take the same types, and its entities may lack a type.
    """
    roles = ROLES + TYPE_ROLES if opened.type_columns else ROLES
    batches = {split: _read(pieces, skipped) for split, pieces in opened.splits.items()}
    if not batches["train"]:
        raise opened.no_training_triples(skipped)
    kind = pa.int32() if opened.ids else pa.large_string()
    tables = {split: _table(its_batches, roles, kind) for split, its_batches in batches.items()}
    if opened.ids:
        splits, spaces = _with_own_ids(tables, opened.ids)
        type_offsets = opened.ids.type_offsets
    else:
        types = _types_in_columns(tables.values()) if opened.type_columns else None
        if opened.node_table is not None:
            types = _table(_read(opened.node_table, skipped), NODE_ROLES, kind)
        triples, entities, relations, type_offsets = encode(tables, types, may_be_untyped=old is not None)
        splits = {split: {"triples": its_triples} for split, its_triples in triples.items()}
        spaces = {ENTITIES: IdSpace.of(len(entities), entities), RELATIONS: IdSpace.of(len(relations), relations)}
    for name in opened.extra:
        column = extra_column(name)
        runs = {split: [batch[column] for batch in its_batches] for split, its_batches in batches.items()}
        arrays, labels = encode_column(name, opened.name, runs, options, old and old.column_type(name))
        for split, values in arrays.items():
            splits[split][column] = values
        if labels is not None:
            spaces[column] = IdSpace.of(len(labels), labels)
    return Contents.of(Vocabulary(spaces, constant(EntityTypes.of_ranges(type_offsets))), opened.extra, splits)


def _read(pieces: Iterable[Piece], skipped: Skipped) -> list[pa.RecordBatch]:
    return [batch for piece in pieces for batch in piece.batches(skipped)]


def _table(batches: Iterable[pa.RecordBatch], roles: Sequence[str], kind: pa.DataType) -> pa.Table:
    return pa.Table.from_batches([batch.select(roles) for batch in batches], pa.schema(dict.fromkeys(roles, kind)))


def _types_in_columns(tables: Iterable[pa.Table]) -> pa.Table:
    """Returns the distinct pairs of an entity and a type, as a node table."""
    ends = [pa.table([table[end], table[f"{end}_type"]], NODE_ROLES) for table in tables for end in ("head", "tail")]
    return pa.concat_tables(ends).group_by(list(NODE_ROLES)).aggregate([])


def _with_own_ids(tables: Mapping[str, pa.Table], ids: Ids) -> tuple[dict[str, Columns], dict[str, IdSpace]]:
    def space(stated: int | None, load: Any, *roles: str) -> IdSpace:
        size = stated or 1 + max(pc.max(table[role]).as_py() or 0 for table in tables.values() for role in roles)
        return IdSpace(size, [constant(load())] if load else [])

    splits, entities = {}, space(ids.n_entity, ids.entity_labels, "head", "tail")
    for split, table in tables.items():
        splits[split] = {"triples": np.column_stack([table[role].to_numpy() for role in ROLES])}
        for side, loaders in (("neg_heads", ids.neg_heads), ("neg_tails", ids.neg_tails)):
            if split in loaders:
                name, rows = f"{side}[{split!r}]", loaders[split]()
                splits[split][side] = checked_candidates(name, rows, len(table), "triples", entities.size)
    return splits, {ENTITIES: entities, RELATIONS: space(ids.n_relation, ids.relation_labels, "relation")}
