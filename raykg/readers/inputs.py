"""Opens an input, and any table of its entities' types, as pieces, which one process or many can then stream.

Opening lists files and reads their tops; only a `split` column takes a whole pass.

`KGDataset.read` and the store both start here, and both number what they read by one rule, so that ids depend on
neither file order nor chunking nor the number of machines:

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

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raykg import checks
from raykg.locations import redacted
from raykg.readers import memory, misreading
from raykg.readers.files import Entry, all_files, is_path, locate
from raykg.readers.formats.id_folders import LookedUp
from raykg.readers.formats.registry import FILE_FORMATS, FOLDER_FORMATS, file_format_of, folder_format_of
from raykg.readers.ids import LabelsAsIds, limits
from raykg.readers.interface import (
    EDGE_ROLES,
    NODE_ROLES,
    PARTS,
    ROLES,
    TYPE_ROLES,
    EmptyPiece,
    Ids,
    Input,
    Piece,
    Skipped,
    shorten,
    warn,
)
from raykg.readers.left_out import refuse_folds, refuse_unread_triples
from raykg.readers.marks import follow_split_column
from raykg.readers.memory import open_data
from raykg.readers.options import TABLE_OPTIONS, WHITESPACE, FileOptions, check_columns
from raykg.readers.selection import TRUTH
from raykg.readers.splits import SPLITS, files_of_dict, find_splits, negatives_beside, two_graphs, usual_names
from raykg.readers.tables import RowPiece, as_false, as_text, check_agreement
from raykg.readers.text.blocks import LinePiece, TextSpan
from raykg.readers.text.delimited import DelimitedPiece, check_headers


def open_input(
    path: Any,
    *,
    entity_types: Any = None,
    type_columns: Any = None,
    false_triples: Any = None,
    part: str | None = None,
    other_files: Sequence[str] = (),
    **keywords: Any,
) -> Input:
    """Finds the format, the splits and their pieces. The arguments are those of `KGDataset.read`.

    `other_files` are read for another purpose, and so are not left out if they lie beside the splits.
    """
    if keywords.get("format") is not None:
        checks.choice("format", keywords["format"], (*FILE_FORMATS, *FOLDER_FORMATS))
    if entity_types is None:
        node_table, options = None, FileOptions.checked(type_columns=type_columns, **keywords)
    else:
        options = FileOptions.checked(**keywords)
        node_table = open_node_table(entity_types, type_columns, options)
        options = replace(options, taken_by_node_table=options_taken(node_table))
    given = None if false_triples is None else open_false_triples(false_triples, options)
    also_read = [*(node_table or ()), *map(EmptyPiece, other_files), *itertools.chain(*(given or {}).values())]
    if part is not None:
        opened = _open_part(
            path, checks.choice("part", part, ("training", "inference")), options, also_read, given is None
        )
    elif is_path(path):
        opened = _open_path(os.fsdecode(path), options, also_read, finds_negatives=given is None)
    else:
        opened = _open_objects(path, options)
    if opened.ids and (entity_types is not None or type_columns):
        raise ValueError(f"{opened.name!r} brings its own ids, which entity_types and type_columns would change")
    opened = replace(
        opened, type_columns=bool(options.type_columns), node_table=node_table, extra=tuple(options.extra or ())
    )
    false = {split: list(filter(None, map(_rejected_rows, pieces))) for split, pieces in opened.splits.items()}
    for split, pieces in (opened.false_splits if given is None else given).items():
        false.setdefault(split, []).extend(pieces)
    in_spaces = _in_id_spaces(Input(opened.name, {split: its for split, its in false.items() if its}), options)
    return replace(_in_id_spaces(opened, options), false_splits=in_spaces.splits)


def open_false_triples(given: Any, options: FileOptions) -> dict[str, list[Piece]]:
    """Opens the option `false_triples`, which has a source for each of some splits."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"false_triples must be a dict by split, such as {{'test': path}}, not {shorten(given)}")
    files = files_of_dict(given)
    return {
        SPLITS.get(name.lower()) or name: _open_false(name, files.get(name, [given[name]]), options) for name in given
    }


def _open_false(part: str, sources: Sequence[Any], options: FileOptions) -> list[Piece]:
    """False triples are read like the true ones, except that they may lack the further columns."""

    def open_one(source: Any, options: FileOptions) -> list[Piece]:
        if not isinstance(source, Entry):
            return memory.open_data(f"false_triples[{part!r}]", source, options)
        return list(
            FILE_FORMATS[options.format if options.format in FILE_FORMATS else file_format_of(source)].open(
                source, options
            )
        )

    pieces: list[Piece] = []
    for source in sources:
        try:
            pieces += open_one(source, options)
        except ValueError:
            pieces += open_one(source, replace(options, extra=None, type_columns=None))
    return [as_false(piece) if isinstance(piece, RowPiece) else piece for piece in pieces] or [EmptyPiece(part)]


def _open_negatives(
    folder: Entry, parts: Iterable[str], options: FileOptions, says_inference: bool = False
) -> dict[str, list[Piece]]:
    """A file that is named as negatives may hold something else, such as lists of candidates, so it is no error."""
    opened = {}
    for part in parts:
        try:
            if files := negatives_beside(folder, part, says_inference):
                pieces = _open_false(part, files, options)
                next(pieces[0].batches(), None)
                opened[part] = pieces
        except (ValueError, ImportError) as error:
            advice = "Name them with false_triples={split: path}, or pass false_triples={} to do without"
            warn(
                folder.path, f"the negatives of {part} are left out, as they do not read as triples ({error}). {advice}"
            )
    return opened


def _rejected_rows(piece: Piece) -> Piece | None:
    """A piece with the rows that the truth column rejects, or None if there is no such column."""
    if isinstance(piece, RowPiece):
        return as_false(piece) if TRUTH in piece.selection else None
    wrapper: Any = piece
    rows = _rejected_rows(wrapper.source) if hasattr(piece, "source") else None
    # Labels stay labels, since a false triple may have one that the folder's maps lack.
    return rows if rows is None or isinstance(piece, LookedUp) else replace(wrapper, source=rows)


def _open_path(path: str, options: FileOptions, also_read: Sequence[Piece], finds_negatives: bool) -> Input:
    root, patterns = locate(path)
    format = options.format or (None if patterns else folder_format_of(root))
    if format in FOLDER_FORMATS and not patterns:
        options.refuse_all_but(FOLDER_FORMATS[format].takes, f"the {format} format")
        opened: Input = FOLDER_FORMATS[format].open(root, options)
    else:
        opened = _checked_input(redacted(path), _open_sources(find_splits(root, patterns), options), options)
    refuse_folds(opened.splits, is_glob=bool(patterns))
    if root.is_folder and not patterns and format not in ("ogb", "wikikg90mv2"):  # OGB's layouts are fixed.
        refuse_unread_triples(root, replace(opened, node_table=also_read), options)
    if root.is_folder and not patterns and format not in FOLDER_FORMATS and finds_negatives:
        opened = replace(opened, false_splits=_open_negatives(root, opened.splits, options))
    return opened


def _open_part(path: Any, part: str, options: FileOptions, also_read: Sequence[Piece], finds_negatives: bool) -> Input:
    """One graph of a folder that has two."""
    root, patterns = locate(os.fsdecode(path)) if is_path(path) else (None, [])
    graphs = two_graphs(root) if root and not patterns else None
    if root is None or graphs is None:
        raise ValueError(
            f"part={part!r} needs a folder with two graphs: train beside inference, inference_validation and "
            "inference_test, or beside msg, valid and test. To read a second graph from elsewhere, pass the first as "
            "relation_vocabulary="
        )
    if layout := options.format is None and folder_format_of(root):
        raise root.error(f"its id maps of {layout} cannot serve two graphs. To do without them, pass format='tsv'")
    splits = {name: _open_sources(files, options) for name, files in graphs.items()}
    every = {name: list(itertools.chain(*its.values())) for name, its in splits.items()}
    opened = _checked_input(redacted(os.fsdecode(path)), splits[part], options)
    both = {**opened.splits, "other": every["inference" if part == "training" else "training"]}
    refuse_unread_triples(root, replace(opened, splits=both, node_table=also_read), options)
    if finds_negatives:
        own = [name for name in opened.splits if part == "training" or name != "train"]  # train's are the first graph's
        says_inference = part == "inference" and any(each.stem == "inference" for each in root.children())
        opened = replace(opened, false_splits=_open_negatives(root, own, options, says_inference))
    if part == "training":
        return opened
    training = [_as_ids(piece) if opened.ids else piece for piece in every["training"]]
    return replace(opened, training=training)


def _as_ids(piece: Piece) -> Piece:
    return piece if piece.has_ids else LabelsAsIds(piece.name, piece.n_bytes, piece, limits(Ids()))


def _open_objects(data: Any, options: FileOptions) -> Input:
    """Data in memory, or a dict with data or a path for each split."""
    given = memory.own_splits(data)
    objects, ids = memory.as_id_arrays({part: given[name] for name, part in usual_names(given).items()})
    if ids:
        options.refuse_all_but((), "a graph of PyKEEN or PyG")
        options = replace(options, columns=(0, 1, 2))  # Their order is in no doubt.
    files = files_of_dict(objects) if given is data else {}
    splits = _open_sources({part: files.get(part, [source]) for part, source in objects.items()}, options, ids)
    refuse_folds({part: splits[part] for part in files if is_path(objects[part])}, is_glob=True)
    opened = _checked_input("the input", splits, options)
    return replace(opened, ids=ids or opened.ids)


def _open_sources(
    sources: Mapping[str, Sequence[Any]], options: FileOptions, ids: Ids | None = None
) -> dict[str, list[Piece]]:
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
            return list(FILE_FORMATS[formats[source]].open(source, options))
        return memory.open_data(f"the {part} data", source, options, ids) or [EmptyPiece(f"the {part} data")]

    parts = [part for part in dict.fromkeys([*PARTS, *sources]) if part in sources or part == "train"]
    return {part: [piece for source in sources.get(part, ()) for piece in open_one(part, source)] for part in parts}


def _checked_input(name: str, splits: dict[str, list[Piece]], options: FileOptions) -> Input:
    """Checks that the pieces fit together, refuses likely misreadings, and follows what the rows say of themselves."""
    pieces = [piece for split in splits.values() for piece in split if not isinstance(piece, EmptyPiece)]
    check_agreement(name, pieces, options)
    check_headers(pieces, options)
    misreading.refuse_misreading(splits, options)
    has_ids = {piece.has_ids: piece.name for piece in pieces}
    splits = follow_split_column(splits)
    if options.integers == "ids":
        for split in splits.values():
            split[:] = map(_as_ids, split)
    elif len(has_ids) > 1:
        raise ValueError(f"{has_ids[True]!r} holds ids, but {has_ids[False]!r} holds labels")
    return Input(name, splits, Ids() if True in has_ids or options.integers == "ids" else None)


def open_node_table(entity_types: Any, columns: Any, given: FileOptions) -> list[Piece]:
    """`columns` are those of the label and the type. `given` are the options for the triples."""
    options = FileOptions(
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


def _open_file(file: Entry, options: FileOptions, delimiter: str | None) -> list[Piece]:
    format = FILE_FORMATS[file_format_of(file)]
    if "type_columns" not in format.takes:
        raise file.error("a node table must be TSV, CSV, Parquet, Arrow or JSON Lines")
    if delimiter and "delimiter" in format.takes:
        # A node table often comes from elsewhere, so the delimiter may be meant for the triples alone.
        first_line = next(filter(str.strip, TextSpan(file, options.encoding).top_lines()), "")
        is_there = "\t" not in first_line and " " in first_line if delimiter == WHITESPACE else delimiter in first_line
        options = replace(options, delimiter=delimiter if is_there else None)
    return list(format.open(file, options))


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


@dataclass(frozen=True)
class _InSpaces(Piece):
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


def _in_id_spaces(opened: Input, options: FileOptions) -> Input:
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
        part: [_InSpaces(piece.name, piece.n_bytes, piece, options.id_spaces, as_types) for piece in pieces]
        for part, pieces in opened.splits.items()
    }
    return replace(opened, splits=splits, type_columns=opened.node_table is None)
