"""Entity types that come apart from the triples: in a file, a table or a mapping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raykg.readers.files import Entry, all_files, is_path
from raykg.readers.formats.registry import FILE_FORMATS, file_format_of
from raykg.readers.interface import NODE_ROLES, Piece
from raykg.readers.memory import open_data
from raykg.readers.options import WHITESPACE, Options, check_columns
from raykg.readers.tables import as_text
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.delimited import DelimitedPiece
from raykg.readers.text.lines import LinePiece


def open_node_table(entity_types: Any, columns: Any, given: Options) -> list[Piece]:
    """`columns` are those of the label and the type. `given` are the options for the triples."""
    options = Options(
        format=given.format,
        columns=check_columns("type_columns", columns, NODE_ROLES),
        encoding=given.encoding,
        skip_bad_rows=given.skip_bad_rows,
        ragged=given.ragged,
        roles=NODE_ROLES,
    )
    if is_path(entity_types):
        return [piece for file in all_files(entity_types) for piece in _open_file(file, options, given.delimiter)]
    table = _as_table(entity_types)
    if table is not entity_types and options.columns:
        raise ValueError(f"type_columns={options.columns} does not apply to entity_types that are a mapping")
    pieces = open_data("entity_types", table, options)
    if any(piece.has_ids for piece in pieces):
        raise TypeError("entity_types must give types to labels, not be an array of ids")
    return pieces


def options_taken(pieces: Sequence[Piece]) -> tuple[str, ...]:
    """Those of the triples' options that these pieces of a node table are read with."""
    if any(isinstance(piece, DelimitedPiece) for piece in pieces):
        return ("delimiter", "ragged", "encoding")
    return ("encoding",) if any(isinstance(piece, LinePiece) for piece in pieces) else ()


def _open_file(file: Entry, options: Options, delimiter: str | None) -> list[Piece]:
    format = FILE_FORMATS[file_format_of(file)]
    if "type_columns" not in format.takes:
        raise file.error("a node table must be TSV, CSV, Parquet, Arrow or JSON Lines")
    if delimiter and "delimiter" in format.takes:
        # A node table often comes from elsewhere, so the delimiter may be meant for the triples alone.
        first_line = next(filter(str.strip, TextSpan(file, options.encoding).top_lines()), "")
        is_there = "\t" not in first_line and " " in first_line if delimiter == WHITESPACE else delimiter in first_line
        options = replace(options, delimiter=delimiter if is_there else None)
    return format.open(file, options)


def _as_table(entity_types: Any) -> Any:
    """A mapping or a pandas Series as a table, without the labels that it gives no type. Anything else as it is."""
    if isinstance(entity_types, Mapping):
        labels, types = list(entity_types), list(entity_types.values())
    elif hasattr(entity_types, "iloc") and entity_types.ndim == 1:
        labels, types = entity_types.index, entity_types
    else:
        return entity_types
    sides = {"the keys of entity_types": labels, "the values of entity_types": types}
    return pa.table([as_text(name, side, integers=True) for name, side in sides.items()], NODE_ROLES).drop_null()
