"""Keeps apart heads and tails that are numbered apart, so that user 1 and item 1 are two entities."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.column_names import kind_named
from raykg.readers.interface import EDGE_ROLES, ROLES, TYPE_ROLES, Input, Piece, Skipped
from raykg.readers.messages import content_error
from raykg.readers.options import Options
from raykg.readers.rows import SAMPLE_ROWS, SEARCH_ROWS, row_pieces, top_tables


@dataclass(frozen=True)
class InSpaces(Piece):
    """The triples of `source`, with `spaces` before its heads and tails, and if `as_types`, as their types."""

    source: Piece
    spaces: tuple[str, ...]
    as_types: bool

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for batch in self.source.batches(skipped):
            columns = {role: batch[role] for role in ROLES}
            for role, type_role, space in zip(EDGE_ROLES, TYPE_ROLES, self.spaces):
                columns[role] = pc.utf8_replace_slice(batch[role], 0, 0, f"{space}:")
                if self.as_types:
                    columns[type_role] = pa.repeat(pa.scalar(space, pa.large_string()), len(batch))
            yield pa.table({**columns, **{name: batch[name] for name in batch.schema.names[len(ROLES) :]}})


def in_id_spaces(opened: Input, options: Options) -> Input:
    """Follows the option `id_spaces`. The spaces are the entities' types, unless other options give those."""
    if not isinstance(options.id_spaces, tuple):
        return opened
    if opened.ids:
        raise ValueError(
            f"{opened.name!r} brings its own ids, which id_spaces would change. If its integers are labels, pass "
            "integers='labels'"
        )
    as_types = not opened.type_columns and opened.node_table is None
    splits = {
        part: [InSpaces(piece.name, piece.n_bytes, piece, options.id_spaces, as_types) for piece in pieces]
        for part, pieces in opened.splits.items()
    }
    return replace(opened, splits=splits, type_columns=opened.node_table is None)


def refuse_merged_spaces(pieces: Sequence[Piece], options: Options) -> None:
    """Refuses columns of integers that are named for different kinds of entity, and have a number in common."""
    # With types, an entity that would have two is an error anyway.
    if options.id_spaces is not None or options.type_columns or options.taken_by_node_table is not None:
        return
    named = [piece for piece in row_pieces(pieces) if piece.selection.has_names]
    if not named or not all(role in named[0].selection.positions for role in EDGE_ROLES):
        return
    names = [named[0].selection.names[named[0].selection.positions[role]] for role in EDGE_ROLES]
    kinds = tuple(map(kind_named, names))
    if not all(kinds) or kinds[0] == kinds[1]:
        return
    for n_row in (SAMPLE_ROWS, SEARCH_ROWS):
        tables = list(top_tables(named, n_row))
        heads, tails = (
            pa.chunked_array([chunk for table in tables for chunk in table[role].chunks], pa.large_string()).unique()
            for role in EDGE_ROLES
        )
        if pc.ascii_is_decimal(heads).false_count or pc.ascii_is_decimal(tails).false_count:
            return
        if len(shared := heads.filter(pc.is_in(heads, tails))):
            raise content_error(
                named[0].name,
                f"the columns {names[0]!r} and {names[1]!r} both have the number {shared[0]}. If they number different "
                f"things, pass id_spaces={kinds}. If it is one entity in both, pass id_spaces=False",
            )
