"""Reads all the pieces of an input into this process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Mapping, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.graph.labels import Labels
from raykg.graph.numbering import encode
from raykg.readers.interface import NODE_ROLES, ROLES, TYPE_ROLES, Ids, Input, Piece, Skipped
from raykg.readers.node_tables import open_node_table
from raykg.readers.options import Options

BySplit = Mapping[str, NDArray[np.int32]]


class Graph(NamedTuple):
    """The arguments of `KGDataset` that an input gives."""

    n_entity: int
    n_relation_type: int
    triples: BySplit
    entity_dict: Labels | None
    relation_dict: Labels | None
    type_offsets: Mapping[str, int] | None
    neg_heads: BySplit | None = None
    neg_tails: BySplit | None = None

    def take(self, rows: Mapping[str, NDArray[np.int64]]) -> Graph:
        """Only these rows of each split, with their candidates."""

        def taken(arrays: BySplit) -> BySplit:
            return {
                part: array if len(rows[part]) == len(array) else array[rows[part]] for part, array in arrays.items()
            }

        heads, tails = (arrays and taken(arrays) for arrays in (self.neg_heads, self.neg_tails))
        return self._replace(triples=taken(self.triples), neg_heads=heads, neg_tails=tails)


def assemble(opened: Input, skipped: Skipped) -> Graph:
    roles = ROLES + TYPE_ROLES if opened.type_columns else ROLES
    kind = pa.int32() if opened.ids else pa.large_string()
    tables = {part: _read_table(pieces, roles, kind, skipped) for part, pieces in opened.splits.items()}
    if not len(tables["train"]):
        raise opened.no_training_triples(skipped)
    if opened.ids:
        return _with_own_ids(tables, opened.ids)
    if opened.node_table is not None:
        types = _read_table(opened.node_table, NODE_ROLES, pa.large_string(), skipped)
    else:
        types = _types_in_columns(tables.values()) if opened.type_columns else None
    triples, entities, relations, type_offsets = encode(tables, types)
    return Graph(len(entities), len(relations), triples, entities, relations, type_offsets)


def read_types(entity_types: Any) -> pa.Table:
    """A node table by itself."""
    return _read_table(open_node_table(entity_types, None, Options()), NODE_ROLES, pa.large_string(), Skipped())


def _read_table(pieces: Iterable[Piece], roles: Sequence[str], kind: pa.DataType, skipped: Skipped) -> pa.Table:
    batches = [batch for piece in pieces for batch in piece.batches(skipped)]
    return pa.Table.from_batches(batches, pa.schema([(role, kind) for role in roles]))


def _types_in_columns(tables: Iterable[pa.Table]) -> pa.Table:
    """The distinct pairs of an entity and a type, as a node table."""
    ends = [pa.table([table[end], table[f"{end}_type"]], NODE_ROLES) for table in tables for end in ("head", "tail")]
    return pa.concat_tables(ends).group_by(list(NODE_ROLES)).aggregate([])


def _with_own_ids(tables: Mapping[str, pa.Table], ids: Ids) -> Graph:
    def count(stated: int | None, *roles: str) -> int:
        return stated or 1 + max(pc.max(table[role]).as_py() or 0 for table in tables.values() for role in roles)

    return Graph(
        count(ids.n_entity, "head", "tail"),
        count(ids.n_relation, "relation"),
        {part: np.column_stack([table[role].to_numpy() for role in ROLES]) for part, table in tables.items()},
        Labels(ids.entity_labels()) if ids.entity_labels else None,
        Labels(ids.relation_labels()) if ids.relation_labels else None,
        ids.type_offsets,
        {part: read() for part, read in ids.neg_heads.items()} or None,
        {part: read() for part, read in ids.neg_tails.items()} or None,
    )
