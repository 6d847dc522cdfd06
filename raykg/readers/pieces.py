"""Opens an input as pieces, which one process or many can then stream.

Opening only lists files and reads their tops. `KGDataset.read` and the store both start here, and both number what
they read by one rule, so that ids depend on neither file order nor chunking nor the number of machines:

1. If the input has `ids`, they are kept, with its counts, labels and type offsets. The rest is for labels.
2. The entities are the distinct heads and tails of all splits, and the relations are the distinct relations of all
   splits. Two labels are the same only if their bytes are. A label that only a node table lists is no entity.
3. A relation's id is its rank in ascending order of UTF-8 bytes, which is how Arrow sorts. Without types, so is an
   entity's.
4. With types, from `type_columns` or a `node_table`, an entity's id is its rank by its type's name and then by its
   label, both in that same order. `type_offsets` has the types that some entity has. An entity with no type, or with
   two different ones, is an error.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raykg import checks
from raykg.readers import memory
from raykg.readers.files import Entry, all_files, is_path, locate
from raykg.readers.formats.registry import (
    FILE_FORMATS,
    FOLDER_FORMATS,
    FORMATS,
    TABLE_OPTIONS,
    file_format_of,
    folder_format_of,
)
from raykg.readers.interface import NODE_ROLES, PARTS, ROLES, TYPE_ROLES, EmptyPiece, Ids, Input, Piece
from raykg.readers.locations import redacted
from raykg.readers.node_tables import open_node_table, options_taken
from raykg.readers.options import Options, check_columns, check_delimiter, check_encoding, check_extra, check_header
from raykg.readers.splits import SPLITS, find_splits
from raykg.readers.text.headers import check_headers


def open_input(
    path: Any,
    *,
    format: str | None = None,
    columns: Sequence[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | int | None = None,
    encoding: str = "utf-8",
    skip_bad_rows: bool = False,
    keep_literals: bool = False,
    entity_types: Any = None,
    type_columns: Sequence[str | int] | None = None,
    extra: Mapping[str, str | int] | Sequence[str] | None = None,
) -> Input:
    """The arguments are those of `KGDataset.read`."""
    type_columns = check_columns("type_columns", type_columns, TYPE_ROLES if entity_types is None else NODE_ROLES)
    options = Options(
        format=None if format is None else checks.choice("format", format, FORMATS),
        columns=check_columns("columns", columns, ROLES),
        delimiter=check_delimiter(delimiter),
        header=check_header(header),
        encoding=check_encoding(encoding),
        skip_bad_rows=checks.flag("skip_bad_rows", skip_bad_rows),
        type_columns=type_columns if entity_types is None else None,
        keep_literals=checks.flag("keep_literals", keep_literals),
        extra=check_extra(extra),
    )
    node_table = None if entity_types is None else open_node_table(entity_types, type_columns, options)
    options = replace(options, taken_by_node_table=options_taken(node_table or ()))
    opened = _open_path(os.fsdecode(path), options) if is_path(path) else _open_objects(path, options)
    if opened.ids and (entity_types is not None or type_columns):
        raise ValueError(f"{opened.name!r} brings its own ids, which entity_types and type_columns would change")
    return replace(
        opened, type_columns=bool(options.type_columns), node_table=node_table, extra=tuple(options.extra or ())
    )


def _open_path(path: str, options: Options) -> Input:
    root, patterns = locate(path)
    format = options.format or (None if patterns else folder_format_of(root))
    if format not in FOLDER_FORMATS or patterns:
        return _open_sources(redacted(path), find_splits(root, patterns), options)
    options.refuse_all_but(FOLDER_FORMATS[format].takes, f"the {format} format")
    return FOLDER_FORMATS[format].open(root, options)


def _open_objects(data: Any, options: Options) -> Input:
    """Data in memory, or a dict with data or a path for each split."""
    given = data if isinstance(data, Mapping) else {"train": data}
    splits = {SPLITS[checks.choice("a split's name", part, SPLITS)]: source for part, source in given.items()}
    if "train" not in splits or len(splits) < len(given):
        raise ValueError(f"the splits must be train and at most one valid and one test, not {list(given)}")
    sources = {part: all_files(source) if is_path(source) else [source] for part, source in splits.items()}
    opened = _open_sources("the input", sources, options)
    factories = [source for source in splits.values() if memory.is_factory(source)]
    if not factories:
        return opened
    if len(factories) < len(splits) or not all(memory.factories_agree(factories[0], each) for each in factories):
        raise ValueError("if one split is a TriplesFactory, all must be, with the same entity_to_id and relation_to_id")
    return replace(opened, ids=memory.ids_of_factory(factories[0]))


def _open_sources(name: str, sources: Mapping[str, Sequence[Any]], options: Options) -> Input:
    """Each split's sources are files that stand alone, or objects in memory."""
    if options.format in FOLDER_FORMATS:
        raise ValueError(f"format={options.format!r} needs the path of a folder")
    flat = [source for split in sources.values() for source in split]
    formats = {file: options.format or file_format_of(file) for file in flat if isinstance(file, Entry)}
    if options.format and flat and not formats:
        raise ValueError(f"format={options.format!r} does not apply to data in memory")
    kinds = {f"the {format} format": FILE_FORMATS[format].takes for format in formats.values()}
    if not all(isinstance(source, Entry) for source in flat):
        kinds["data in memory"] = TABLE_OPTIONS
    for kind, takes in kinds.items():
        # Types and extra columns must come with every triple. Any other option may be meant for just some of the files.
        meant_for_others = {option for each in kinds.values() for option in each} - {"type_columns", "extra"}
        options.refuse_all_but({*takes, *meant_for_others}, kind)

    def open_one(part: str, source: Any) -> list[Piece]:
        if isinstance(source, Entry):
            return FILE_FORMATS[formats[source]].open(source, options)
        return memory.open_data(f"the {part} data", source, options) or [EmptyPiece(f"the {part} data")]

    splits = {
        part: [piece for source in sources.get(part, ()) for piece in open_one(part, source)]
        for part in PARTS
        if part in sources or part == "train"
    }
    pieces = [piece for split in splits.values() for piece in split if not isinstance(piece, EmptyPiece)]
    check_headers(pieces, options)
    examples = {piece.has_ids: piece.name for piece in pieces}
    if len(examples) > 1:
        raise ValueError(f"{examples[True]!r} holds ids, but {examples[False]!r} holds labels")
    return Input(name, splits, Ids() if True in examples else None)
