"""The formats that can be read, and which of them a path is in."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from raykg.readers.files import Entry, glob
from raykg.readers.formats import columnar, id_folders, json, npy, ogb
from raykg.readers.formats.rdf import open_rdf_document, open_rdf_lines
from raykg.readers.interface import Input, Piece
from raykg.readers.options import TABLE_OPTIONS, TEXT_OPTIONS, FileOptions
from raykg.readers.text.delimited import open_csv, open_delimited


class FileFormat(NamedTuple):
    """A format in which each file stands alone. `takes` lists the format-specific options that it accepts."""

    suffixes: tuple[str, ...]
    open: Callable[[Entry, FileOptions], list[Piece]]
    takes: tuple[str, ...]


class FolderFormat(NamedTuple):
    """A folder of files that belong together, known by any of its `markers`: patterns of paths below it."""

    markers: tuple[str, ...]
    open: Callable[[Entry, FileOptions], Input]
    takes: tuple[str, ...] = ()


_RDF_OPTIONS = ("keep_literals", "encoding")
_MAPPED_OPTIONS = tuple(option for option in TEXT_OPTIONS if option != "type_columns")

FILE_FORMATS = {
    "tsv": FileFormat((".tsv", ".txt", ".tab", ".sif", ".kg", ".edges", ".edgelist"), open_delimited, TEXT_OPTIONS),
    "csv": FileFormat((".csv",), open_csv, TEXT_OPTIONS),
    "parquet": FileFormat((".parquet", ".pq"), columnar.open_parquet, TABLE_OPTIONS),
    "arrow": FileFormat((".arrow", ".arrows", ".feather", ".ipc"), columnar.open_arrow, TABLE_OPTIONS),
    "jsonl": FileFormat((".jsonl", ".ndjson", ".json"), json.open_json, (*TABLE_OPTIONS, "encoding")),
    "ntriples": FileFormat((".nt",), partial(open_rdf_lines, syntax="N_TRIPLES"), _RDF_OPTIONS),
    "nquads": FileFormat((".nq",), partial(open_rdf_lines, syntax="N_QUADS"), _RDF_OPTIONS),
    "turtle": FileFormat((".ttl",), partial(open_rdf_document, syntax="TURTLE"), ("keep_literals",)),
    "trig": FileFormat((".trig",), partial(open_rdf_document, syntax="TRIG"), ("keep_literals",)),
    "rdfxml": FileFormat((".rdf", ".owl"), partial(open_rdf_document, syntax="RDF_XML"), ("keep_literals",)),
    "npy": FileFormat((".npy",), npy.open_npy, ("columns", "extra", "truth_column")),
}
FOLDER_FORMATS = {
    "openke": FolderFormat(id_folders.OPENKE_SPLITS + id_folders.OPENKE_MAPS, id_folders.open_openke, _MAPPED_OPTIONS),
    "dglke": FolderFormat(id_folders.DGLKE_MAPS, id_folders.open_dglke, _MAPPED_OPTIONS),
    "libkge": FolderFormat(("*.del",), id_folders.open_libkge, ("encoding",)),
    "ogb": FolderFormat(("split/*/train.pt", "split/*/split_dict.pt"), ogb.open_ogb),
    "wikikg90mv2": FolderFormat(("processed/train_hrt.npy", "train_hrt.npy"), ogb.open_wikikg90m),
}
FORMATS = (*FILE_FORMATS, *FOLDER_FORMATS)


def folder_format_of(root: Entry) -> str | None:
    """The folder format that `root` is in, or that it is a file of."""
    names = [name for name, format in FOLDER_FORMATS.items() if any(_marks(each, root) for each in format.markers)]
    if len(names) > 1:
        raise root.error(f"it has files of more than one layout. Pass {' or '.join(f'format={n!r}' for n in names)}")
    return names[0] if names else None


def file_format_of(file: Entry) -> str:
    """The name of the format that the file's suffix stands for. An unknown suffix is a ValueError."""
    # Read alone, as TSV, such a file would give a graph with other ids, or with tails for relations.
    if layout := folder_format_of(file):
        raise file.error(f"this belongs to a folder with format={layout!r}. Pass that folder")
    for name, format in FILE_FORMATS.items():
        if file.plain_name.endswith(format.suffixes):
            return name
    known = ", ".join(f"{name!r} ({', '.join(format.suffixes)})" for name, format in FILE_FORMATS.items())
    raise file.error(f"the name is not that of a supported format. Convert the file, or pass format= one of {known}")


def _marks(marker: str, root: Entry) -> bool:
    *folders, name = marker.split("/")
    if not root.is_folder:
        return not folders and fnmatch.fnmatchcase(root.plain_name, name)
    files = glob(root, [*folders, "*"]) if folders else root.children()
    return any(fnmatch.fnmatchcase(file.plain_name, name) for file in files)
