"""The formats that can be read, and the way from a path to the pieces of each split."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from typing import NamedTuple

from raykg import checks
from raykg.readers import delimited
from raykg.readers.files import Entry, find_splits, locate
from raykg.readers.interface import Input, Piece
from raykg.readers.options import Options


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    open: Callable[[Entry, Options], list[Piece]]


FORMATS = {
    "tsv": Format((".tsv", ".txt"), delimited.open_tsv),
    "csv": Format((".csv",), delimited.open_csv),
}

# These layouts bring their own ids or column order, so reading their text files as TSV would give another graph.
_LAYOUTS_WITH_IDS = {"*2id.txt": "OpenKE", "entities.dict": "DGL-KE", "relations.dict": "DGL-KE", "*.del": "LibKGE"}


def open_path(path: str, options: Options) -> Input:
    given = None if options.format is None else FORMATS[checks.choice("format", options.format, FORMATS)]
    root, patterns = locate(path)
    if given is None and not patterns:
        for entry in root.children():
            _refuse_layout_with_ids(entry)
    splits = find_splits(root, patterns)
    formats = {file: given or _format_of(file) for files in splits.values() for file in files}
    pieces = {part: [p for file in files for p in formats[file].open(file, options)] for part, files in splits.items()}
    delimited.check_headers([piece for split in pieces.values() for piece in split], options)
    return Input(path, {"train": [], **pieces})


def _refuse_layout_with_ids(entry: Entry) -> None:
    for pattern, layout in _LAYOUTS_WITH_IDS.items():
        if fnmatch.fnmatchcase(entry.plain_name, pattern):
            raise entry.error(
                f"this belongs to the {layout} layout, which is not supported. To read labelled splits as plain text "
                "and give them new ids, pass format='tsv', and columns= unless the order is head, relation, tail"
            )


def _format_of(file: Entry) -> Format:
    _refuse_layout_with_ids(file)
    for candidate in FORMATS.values():
        if file.plain_name.endswith(candidate.suffixes):
            return candidate
    known = " or ".join(f"format={name!r} ({', '.join(each.suffixes)})" for name, each in FORMATS.items())
    raise file.error(f"the name is not that of a supported format. Convert the file, or if it is one, pass {known}")
