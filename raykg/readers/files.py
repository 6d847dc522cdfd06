"""Finds the files that a path stands for, and the split of each."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raykg.readers.interface import Piece
from raykg.readers.messages import content_error

SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "dev": "valid", "test": "test"}

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ARCHIVES = (".zip", ".xz", ".7z", ".tar", ".tgz")
_NOT_DATA = (".py", ".ipynb", ".sh", ".log", ".md")
_TEXT = (".txt", ".tsv")
_WILDCARD = re.compile(r"[*?\[]")
_PART_NUMBER = re.compile(r"[-_.](part[-_]?)?\d+(-of-\d+(-\w+)?)?$")
_INNER_SUFFIX = re.compile(r"\.(tsv|csv|txt)$")  # Windows, hiding suffixes, saves valid.tsv.txt
_AS_PLAIN_TEXT = (
    ". To read its splits as plain text and give them new ids, pass format='tsv', and columns= unless the order is "
    "head, relation, tail"
)


@dataclass(frozen=True)
class Entry:
    """A file or a folder."""

    filesystem: fs.FileSystem = field(compare=False)
    path: str
    is_folder: bool
    size: int = field(default=0, compare=False)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def plain_name(self) -> str:
        """The name in lower case, without the suffix of its compression."""
        stem, suffix = posixpath.splitext(self.name.lower())
        return stem if suffix in (*_CODECS, *_ARCHIVES) else stem + suffix

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.plain_name)[0]

    @property
    def codec(self) -> str | None:
        return _CODECS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def parent(self) -> Entry:
        return Entry(self.filesystem, posixpath.dirname(self.path), is_folder=True)

    @property
    def folder(self) -> Entry:
        """This folder, or the one that this file is in."""
        return self if self.is_folder else self.parent

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The file's bytes, decompressed."""
        try:
            with self.filesystem.open_input_stream(self.path, compression=self.codec) as stream:
                yield stream
        except OSError as error:
            # The system's own errors have a number. pyarrow's complaints about compressed bytes have none, and no path.
            if self.codec is None or error.errno is not None:
                raise
            raise self.error(f"could not be read as {self.codec}: {error}") from error

    def open_seekable(self) -> pa.NativeFile:
        """The file's bytes, to read in any order."""
        if self.codec:
            raise self.error("unpack this first. Its format is read in parts, which compression does not allow")
        return self.filesystem.open_input_file(self.path)

    def children(self) -> list[Entry]:
        """A folder's entries in order of name, without hidden ones and markers such as Spark's `_SUCCESS`."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path)) if self.is_folder else []
        return [
            Entry(self.filesystem, info.path, info.type == fs.FileType.Directory, info.size or 0)
            for info in sorted(found, key=lambda info: info.path)
            if not info.base_name.startswith((".", "_")) and not info.base_name.endswith(_NOT_DATA)
        ]

    def find(self, path: str) -> Entry | None:
        """What is at `path` below this folder. It may be in any case, and compressed."""
        name, _, rest = path.partition("/")
        found = next((child for child in self.children() if child.plain_name == name.lower()), None)
        return found.find(rest) if found and rest else found

    def require(self, path: str) -> Entry:
        """As `find`, for a file that the folder's layout cannot do without."""
        found = self.find(path)
        if found is None:
            has_text = any(_split_named(child) and child.plain_name.endswith(_TEXT) for child in self.children())
            raise self.error(f"found no {path}, which the folder's layout needs{_AS_PLAIN_TEXT if has_text else ''}")
        return found

    def files(self) -> list[Entry]:
        """This file, or every file below this folder."""
        return [file for child in self.children() for file in child.files()] if self.is_folder else [self]

    def error(self, problem: str, line: int | None = None) -> ValueError:
        return content_error(self.path, problem, line)


@dataclass(frozen=True)
class FilePiece(Piece):
    """A piece of one file: by default, all of it."""

    file: Entry

    @property
    def name(self) -> str:
        return self.file.path

    @property
    def n_bytes(self) -> int:
        return self.file.size


def is_path(source: Any) -> bool:
    return isinstance(source, (str, bytes, os.PathLike))


def locate(path: str) -> tuple[Entry, list[str]]:
    """The part of `path` that exists, and the glob patterns that follow it, one for each level."""
    if "://" in path:
        filesystem, inner = fs.FileSystem.from_uri(path)
    else:
        filesystem, inner = fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    patterns: list[str] = []
    while (info := filesystem.get_file_info(inner)).type == fs.FileType.NotFound and _WILDCARD.search(inner):
        inner, pattern = posixpath.split(inner)
        patterns.insert(0, pattern)
    if info.type not in (fs.FileType.File, fs.FileType.Directory):
        raise FileNotFoundError(f"there is no file or folder at {path!r}")
    return Entry(filesystem, inner, info.type == fs.FileType.Directory, info.size or 0), patterns


def find_splits(root: Entry, patterns: list[str]) -> dict[str, list[Entry]]:
    """The files of each split, in the order train, valid, test."""
    if patterns:
        splits = _glob_splits(root, patterns)
    elif root.is_folder:
        splits = _folder_splits(root)
    else:
        splits = {"train": [root]}
    return {part: _unpacked(splits[part]) for part in ("train", "valid", "test") if part in splits}


def all_files(path: Any) -> list[Entry]:
    """The files of a file, a folder or a glob, whatever splits their names speak of."""
    return _unpacked(_matches(*locate(os.fsdecode(path))))


def named_splits(root: Entry, pattern: str) -> dict[str, Entry]:
    """The file of each split in a layout that names them by `pattern`, such as "{}.del". A lone file is `train`."""
    if not root.is_folder:
        return {"train": root}
    splits = {"train": root.require(pattern.format("train"))}
    for name, part in SPLITS.items():
        if part not in splits and (file := root.find(pattern.format(name))):
            splits[part] = file
    return splits


def _unpacked(files: list[Entry]) -> list[Entry]:
    for file in files:
        if file.name.lower().endswith(_ARCHIVES) or file.plain_name.endswith(_ARCHIVES):
            raise file.error(f"unpack this first. Only files compressed as {', '.join(_CODECS)} are read directly")
    return files


def _split_named(entry: Entry) -> str | None:
    return SPLITS.get(_PART_NUMBER.sub("", _INNER_SUFFIX.sub("", entry.stem)))


def _by_split(root: Entry, entries: list[Entry]) -> dict[str, list[Entry]]:
    """A split is one entry, or several that are numbered, such as `train-00000-of-00002.parquet`."""
    named: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if part := _split_named(entry):
            parts = named.setdefault(part, {})
            first = next(iter(parts.values()), None)
            if first and (entry.stem in parts or not all(_PART_NUMBER.search(each.stem) for each in (first, entry))):
                raise root.error(
                    f"{parts.get(entry.stem, first).path!r} and {entry.path!r} could both be the {part} split. "
                    "Move one away, or pass a glob that matches only one"
                )
            parts[entry.stem] = entry
    return {part: list(parts.values()) for part, parts in named.items()}


def _folder_splits(folder: Entry) -> dict[str, list[Entry]]:
    children = folder.children()
    named = _by_split(folder, children)
    if not named and folder.plain_name.endswith(".parquet"):  # One table in parts, as Spark writes it.
        return {"train": folder.files()}
    if "train" not in named:
        raise folder.error(
            "found no train split. Looked for files or subfolders named train, valid (or val, validation, dev) and "
            f"test among {[child.name for child in children[:10]]}{' and more' if children[10:] else ''}. "
            "To read other files as the train split, pass a file or a glob"
        )
    return {part: [file for entry in entries for file in entry.files()] for part, entries in named.items()}


def _matches(root: Entry, patterns: list[str]) -> list[Entry]:
    files = list(dict.fromkeys(glob(root, patterns)))
    if not files:
        raise FileNotFoundError(f"no file matches {posixpath.join(root.path, *patterns)!r}")
    return files


def _glob_splits(root: Entry, patterns: list[str]) -> dict[str, list[Entry]]:
    """A glob's matches are all the train split, unless their names say that they are different splits."""
    files = _matches(root, patterns)
    below = {file: file.path[len(root.path) :].lstrip("/") for file in files}
    if len({_splits_mentioned(path) for path in below.values()}) == 1:
        return {"train": files}

    tops = {file: replace(root, path=posixpath.join(root.path, below[file].split("/")[0])) for file in files}
    for file, top in tops.items():
        if not _split_named(top):
            raise file.error(
                "this is not named train, valid or test, but the glob's matches seem to be of different splits. "
                "Narrow the glob, or pass a folder whose files or subfolders have those names"
            )
    named = _by_split(root, list(dict.fromkeys(tops.values())))
    return {part: [file for file in files if _split_named(tops[file]) == part] for part in named}


def _splits_mentioned(path: str) -> frozenset[str]:
    return frozenset(SPLITS[word] for word in re.findall("[a-z]+", path.lower()) if word in SPLITS)


def glob(entry: Entry, patterns: list[str]) -> list[Entry]:
    if not patterns:
        return entry.files()
    pattern, *rest = patterns
    if pattern == "**":
        return glob(entry, rest) + [file for child in entry.children() for file in glob(child, patterns)]
    matches = [child for child in entry.children() if fnmatch.fnmatchcase(child.name, pattern)]
    return [file for match in matches for file in glob(match, rest)]
