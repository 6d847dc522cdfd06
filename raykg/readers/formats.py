"""The formats that can be read, and the way from a path to a table of labels for each split."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from raykg import checks
from raykg.readers import delimited
from raykg.readers.columns import Triples, check_agreement, no_triples
from raykg.readers.files import Entry, find_splits, locate
from raykg.readers.options import Options


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    read: Callable[[Entry, Options], Triples]


FORMATS = {
    "tsv": Format((".tsv", ".txt"), delimited.read_tsv),
    "csv": Format((".csv",), delimited.read_csv),
}

# These layouts bring their own ids or column order, so reading their text files as TSV would give another graph.
_LAYOUTS_WITH_IDS = {"*2id.txt": "OpenKE", "entities.dict": "DGL-KE", "relations.dict": "DGL-KE", "*.del": "LibKGE"}


def read_splits(path: str, options: Options) -> tuple[dict[str, pa.Table], dict[str, int]]:
    """Each split's labelled triples in file order, and the number of skipped rows in each file that had any."""
    given = None if options.format is None else FORMATS[checks.choice("format", options.format, FORMATS)]
    root, patterns = locate(path)
    if given is None and not patterns:
        for entry in root.children():
            _refuse_layout_with_ids(entry)
    splits = find_splits(root, patterns)
    formats = {file: given or _format_of(file) for files in splits.values() for file in files}
    read = {file: _read_file(file, format, options) for file, format in formats.items()}
    check_agreement({file: triples.columns for file, triples in read.items() if triples.columns})

    tables = {
        part: pa.concat_tables([no_triples(), *(read[file].table for file in files)]) for part, files in splits.items()
    }
    skipped = {file.path: triples.n_skipped for file, triples in read.items() if triples.n_skipped}
    if not tables.get("train"):
        looked_in = [file.path for file in splits.get("train", [])]
        raise ValueError(
            f"{path!r}: found no training triples. Looked for rows of head, relation and tail in the train split's "
            f"files, {looked_in[:10]}" + (f", and skipped {sum(skipped.values())} bad rows" if skipped else "")
        )
    return tables, skipped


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


def _read_file(file: Entry, format: Format, options: Options) -> Triples:
    try:
        return format.read(file, options)
    except OSError as error:
        # The system's own errors have a number. pyarrow's complaints about compressed bytes have none, and no path.
        if file.codec is None or error.errno is not None:
            raise
        raise file.error(f"could not be read as {file.codec}: {error}") from error
