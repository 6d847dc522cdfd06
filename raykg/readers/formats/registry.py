"""The formats that can be read, and which of them a path is in."""

from __future__ import annotations

import fnmatch
import importlib
from typing import Any, NamedTuple

from raykg.readers.files import Entry, glob
from raykg.readers.formats.id_folders import DGLKE_MAPS, OPENKE_MAPS, OPENKE_SPLITS
from raykg.readers.options import TABLE_OPTIONS, TEXT_OPTIONS, FileOptions


class Format(NamedTuple):
    """How to recognise and open one format. docs/development.md shows how to add one."""

    patterns: tuple[str, ...]
    """The suffixes of a file format. For a folder format, patterns of paths below the folder, any of which marks it."""
    opener: str
    """A function in `raykg.readers`. It turns a file into a list of `Piece`s, or a folder into an `Input`."""
    takes: tuple[str, ...] = ()
    """Those of `TEXT_OPTIONS` and "keep_literals" that it follows. The others are refused."""

    def open(self, entry: Entry, options: FileOptions) -> Any:
        """Calls the `opener`, whose module is imported only now."""
        module, _, name = f"raykg.readers.{self.opener}".rpartition(".")
        return getattr(importlib.import_module(module), name)(entry, options)


_TSV_SUFFIXES = (".tsv", ".txt", ".tab", ".sif", ".kg", ".edges", ".edgelist")
_MAPPED_OPTIONS = tuple(option for option in TEXT_OPTIONS if option != "type_columns")

FILE_FORMATS = {
    "tsv": Format(_TSV_SUFFIXES, "text.delimited.open_delimited", TEXT_OPTIONS),
    "csv": Format((".csv",), "text.delimited.open_csv", TEXT_OPTIONS),
    "parquet": Format((".parquet", ".pq"), "formats.columnar.open_parquet", TABLE_OPTIONS),
    "arrow": Format((".arrow", ".arrows", ".feather", ".ipc"), "formats.columnar.open_arrow", TABLE_OPTIONS),
    "jsonl": Format((".jsonl", ".ndjson", ".json"), "formats.json.open_json", (*TABLE_OPTIONS, "encoding")),
    "ntriples": Format((".nt",), "formats.rdf.open_ntriples", ("keep_literals", "encoding")),
    "nquads": Format((".nq",), "formats.rdf.open_nquads", ("keep_literals", "encoding")),
    "turtle": Format((".ttl",), "formats.rdf.open_turtle", ("keep_literals",)),
    "trig": Format((".trig",), "formats.rdf.open_trig", ("keep_literals",)),
    "rdfxml": Format((".rdf", ".owl"), "formats.rdf.open_rdf_xml", ("keep_literals",)),
    "npy": Format((".npy",), "formats.npy.open_npy", ("columns", "extra", "truth_column")),
}
FOLDER_FORMATS = {
    "openke": Format(OPENKE_SPLITS + OPENKE_MAPS, "formats.id_folders.open_openke", _MAPPED_OPTIONS),
    "dglke": Format(DGLKE_MAPS, "formats.id_folders.open_dglke", _MAPPED_OPTIONS),
    "libkge": Format(("*.del",), "formats.id_folders.open_libkge", ("encoding",)),
    "ogb": Format(("split/*/train.pt", "split/*/split_dict.pt"), "formats.ogb.open_ogb"),
    "wikikg90mv2": Format(("processed/train_hrt.npy", "train_hrt.npy"), "formats.ogb.open_wikikg90m"),
}


def folder_format_of(root: Entry) -> str | None:
    """The folder format that `root` is in, or that it is a file of."""
    names = [name for name, format in FOLDER_FORMATS.items() if any(_marks(each, root) for each in format.patterns)]
    if len(names) > 1:
        raise root.error(f"it has files of more than one layout. Pass {' or '.join(f'format={n!r}' for n in names)}")
    return names[0] if names else None


def file_format_of(file: Entry) -> str:
    """The name of the format that the file's suffix stands for. An unknown suffix is a ValueError."""
    # Read alone, as TSV, such a file would give a graph with other ids, or with tails for relations.
    if layout := folder_format_of(file):
        raise file.error(f"this belongs to a folder with format={layout!r}. Pass that folder")
    for name, format in FILE_FORMATS.items():
        if file.plain_name.endswith(format.patterns):
            return name
    known = ", ".join(f"{name!r} ({', '.join(format.patterns)})" for name, format in FILE_FORMATS.items())
    raise file.error(f"the name is not that of a supported format. Convert the file, or pass format= one of {known}")


def _marks(marker: str, root: Entry) -> bool:
    *folders, name = marker.split("/")
    if not root.is_folder:
        return not folders and fnmatch.fnmatchcase(root.plain_name, name)
    files = glob(root, [*folders, "*"]) if folders else root.children()
    return any(fnmatch.fnmatchcase(file.plain_name, name) for file in files)
