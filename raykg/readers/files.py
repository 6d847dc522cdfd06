"""Finds the files that a path stands for, and the split of each."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa
from pyarrow import fs

SPLITS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "dev": "valid", "test": "test"}

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ARCHIVES = (".zip", ".xz", ".7z", ".tar", ".tgz")
_NOT_DATA = (".py", ".ipynb", ".sh", ".log", ".md")
_WILDCARD = re.compile(r"[*?\[]")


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
    def codec(self) -> str | None:
        return _CODECS.get(posixpath.splitext(self.name.lower())[1])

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

    def files(self) -> list[Entry]:
        """This file, or every file below this folder."""
        return [file for child in self.children() for file in child.files()] if self.is_folder else [self]

    def error(self, problem: str, line: int | None = None) -> ValueError:
        return ValueError(f"{self.path!r}{'' if line is None else f', line {line}'}: {problem}")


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
    for files in splits.values():
        for file in files:
            if file.name.lower().endswith(_ARCHIVES) or file.plain_name.endswith(_ARCHIVES):
                raise file.error(f"unpack this first. Only files compressed as {', '.join(_CODECS)} are read directly")
    return {part: splits[part] for part in ("train", "valid", "test") if part in splits}


def _split_named(entry: Entry) -> str | None:
    return SPLITS.get(posixpath.splitext(entry.plain_name)[0])


def _by_split(root: Entry, entries: list[Entry]) -> dict[str, Entry]:
    named: dict[str, Entry] = {}
    for entry in entries:
        part = _split_named(entry)
        if part and named.setdefault(part, entry) is not entry:
            raise root.error(
                f"{named[part].path!r} and {entry.path!r} could both be the {part} split. "
                "Move one away, or pass a glob that matches only one"
            )
    return named


def _folder_splits(folder: Entry) -> dict[str, list[Entry]]:
    children = folder.children()
    named = _by_split(folder, children)
    if "train" not in named:
        raise folder.error(
            "found no train split. Looked for files or subfolders named train, valid (or val, validation, dev) and "
            f"test among {[child.name for child in children[:10]]}{' and more' if children[10:] else ''}. "
            "To read other files as the train split, pass a file or a glob"
        )
    return {part: entry.files() for part, entry in named.items()}


def _glob_splits(root: Entry, patterns: list[str]) -> dict[str, list[Entry]]:
    """A glob's matches are all the train split, unless their names say that they are different splits."""
    files = list(dict.fromkeys(_glob(root, patterns)))
    if not files:
        raise FileNotFoundError(f"no file matches {posixpath.join(root.path, *patterns)!r}")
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
    return {part: [file for file in files if tops[file] == top] for part, top in named.items()}


def _splits_mentioned(path: str) -> frozenset[str]:
    return frozenset(SPLITS[word] for word in re.findall("[a-z]+", path.lower()) if word in SPLITS)


def _glob(entry: Entry, patterns: list[str]) -> list[Entry]:
    if not patterns:
        return entry.files()
    pattern, *rest = patterns
    if pattern == "**":
        return _glob(entry, rest) + [file for child in entry.children() for file in _glob(child, patterns)]
    matches = [child for child in entry.children() if fnmatch.fnmatchcase(child.name, pattern)]
    return [file for match in matches for file in _glob(match, rest)]
