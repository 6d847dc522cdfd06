"""Entity types that come apart from the triples: in a file, a table or a mapping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from raykg.readers.files import all_files, is_path
from raykg.readers.formats import FILE_FORMATS, file_format_of
from raykg.readers.interface import NODE_ROLES, Piece
from raykg.readers.memory import open_data
from raykg.readers.options import Options
from raykg.readers.tables import as_text


def open_node_table(
    entity_types: Any,
    columns: tuple[str | int, ...] | None = None,
    encoding: str = "utf-8",
    skip_bad_rows: bool = False,
) -> list[Piece]:
    """`columns` are those of the label and the type."""
    options = Options(columns=columns, encoding=encoding, skip_bad_rows=skip_bad_rows, roles=NODE_ROLES)
    if is_path(entity_types):
        pieces = []
        for file in all_files(entity_types):
            format = FILE_FORMATS[file_format_of(file)]
            if "type_columns" not in format.takes:
                raise file.error("a node table must be TSV, CSV, Parquet, Arrow or JSON Lines")
            pieces += format.open(file, options)
        return pieces
    table = _as_table(entity_types)
    if table is not entity_types and options.columns:
        raise ValueError(f"type_columns={options.columns} does not apply to entity_types that are a mapping")
    pieces = open_data("entity_types", table, options)
    if any(piece.has_ids for piece in pieces):
        raise TypeError("entity_types must give types to labels, not be an array of ids")
    return pieces


def _as_table(entity_types: Any) -> Any:
    """A mapping or a pandas Series as a table, without the labels that it gives no type. Anything else as it is."""
    if isinstance(entity_types, Mapping):
        labels, types = list(entity_types), list(entity_types.values())
    elif hasattr(entity_types, "iloc") and entity_types.ndim == 1:
        labels, types = entity_types.index, entity_types
    else:
        return entity_types
    return pa.table(
        {
            "label": as_text("the keys of entity_types", labels, integers=True),
            "type": as_text("the values of entity_types", types, integers=True),
        }
    ).drop_null()
