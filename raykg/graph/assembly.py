"""Reads all the pieces of an input into this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.graph.arrow_arrays import Columns
from raykg.graph.candidates import checked_candidates
from raykg.graph.column_names import checked_name
from raykg.graph.column_options import ColumnOptions
from raykg.graph.column_types import encode_column
from raykg.graph.contents import Contents
from raykg.graph.entity_types import EntityTypes
from raykg.graph.numbering import encode
from raykg.graph.vocabulary import ENTITIES, RELATIONS, IdSpace, Vocabulary, constant
from raykg.readers.interface import NODE_ROLES, ROLES, TYPE_ROLES, Ids, Input, Piece, Skipped, extra_column
from raykg.readers.pieces import open_input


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
