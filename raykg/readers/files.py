"""Finds and opens the files that a path stands for, on any filesystem."""

from __future__ import annotations

import contextlib
import fnmatch
import lzma
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from raykg.caching import cached_property
from raykg.locations import redacted, resolve
from raykg.readers.interface import content_error

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_CODECS.update({".gzip": "gzip", ".zstd": "zstd"})
# A name such as `df.parquet.gz` usually tells of the compression inside the file, which its own reader undoes.
_INNER_CODECS = (".snappy", ".brotli", ".br")
_COMPRESSED_INSIDE = (b"PAR1", b"ARROW1")
_LFS_POINTER, _LFS_MAX_BYTES = b"version https://git-lfs", 1024
# Tables whose folders keep the files of old versions, each with what marks it and what reads its live rows.
_VERSIONED_TABLES = {
    "Delta Lake": ("_delta_log", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    "Hudi": (".hoodie", "ray.data.read_hudi(path)"),
    "Iceberg": ("metadata", "pyiceberg's table.scan().to_arrow()"),
}
_ARCHIVES = (".zip", ".7z", ".tar", ".tgz")
_NOT_DATA = (".py", ".ipynb", ".sh", ".log", ".md")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Entry:
    """A file or a folder."""

    filesystem: fs.FileSystem = field(compare=False)
    path: str
    is_folder: bool
    size: int = field(default=0, compare=False)

    @cached_property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)

    @cached_property
    def plain_name(self) -> str:
        """The name in lower case, without the suffix of its compression."""
        stem, suffix = posixpath.splitext(self.name.lower())
        return stem if suffix in (*_CODECS, *_INNER_CODECS, *_ARCHIVES) else stem + suffix

    @property
    def stem(self) -> str:
        """The `plain_name`, without its format's suffix too."""
        return posixpath.splitext(self.plain_name)[0]

    @cached_property
    def codec(self) -> str | None:
        """The compression that the name's suffix stands for, or None."""
        return _CODECS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def parent(self) -> Entry:
        """The folder that this is in."""
        return Entry(self.filesystem, posixpath.dirname(self.path), is_folder=True)

    @property
    def folder(self) -> Entry:
        """This folder, or the one that this file is in."""
        return self if self.is_folder else self.parent

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that Hive's folders, such as `year=2020`, give the file in them."""
        key, equals, value = self.parent.name.partition("=")
        if not (key and equals):
            return {}
        return {**self.parent.partition, unquote(key): None if value == _HIVE_NULL else unquote(value)}

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The file's bytes, decompressed."""
        self._refuse_lfs_pointer()
        naming = self.reading_as(self.codec) if self.codec else contextlib.nullcontext()
        if self.codec == "xz":  # pyarrow lacks this one.
            with naming, self.filesystem.open_input_stream(self.path, None) as packed, lzma.open(packed) as stream:
                yield stream
        else:
            with naming, self.filesystem.open_input_stream(self.path, self.codec) as stream:
                yield stream

    @contextlib.contextmanager
    def reading_as(self, format: str) -> Iterator[None]:
        """Turns a parser's or a decompressor's complaint about the bytes into a ValueError that names the file."""
        try:
            yield
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:  # The system's own errors.
                raise
            raise self.error(f"could not be read as {format}: {error}") from error

    def open_seekable(self) -> pa.NativeFile:
        """The file's bytes, to read in any order."""
        self._refuse_lfs_pointer()
        if self.codec and not self._top().startswith(_COMPRESSED_INSIDE):
            raise self.error("unpack this first. Its format is read in parts, which compression does not allow")
        return self.filesystem.open_input_file(self.path)

    def children(self) -> list[Entry]:
        """A folder's entries in order of name, without hidden ones and markers such as Spark's `_SUCCESS`."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path)) if self.is_folder else []
        self.refuse_versioned_table({info.base_name for info in found if info.type == fs.FileType.Directory})
        return [
            Entry(self.filesystem, info.path, info.type == fs.FileType.Directory, info.size or 0)
            for info in sorted(found, key=lambda info: info.path)
            if not info.base_name.startswith((".", "_")) and not info.base_name.endswith(_NOT_DATA)
        ]

    def refuse_versioned_table(self, subfolders: Collection[str]) -> None:
        """Raises a ValueError if this folder's `subfolders` show that only a log knows which of its files count."""
        for kind, (marker, reader) in _VERSIONED_TABLES.items():
            if marker not in subfolders:
                continue
            log = self.filesystem.get_file_info(fs.FileSelector(f"{self.path}/{marker}"))
            if kind != "Iceberg" or any(".metadata.json" in info.base_name for info in log):
                raise self.error(
                    f"this is a table of {kind}, whose files also hold deleted and replaced rows. "
                    f"Pass its live rows, as {reader} gives them"
                )

    def find(self, *paths: str) -> Entry | None:
        """What is at the first of `paths` that this folder has. It may be in any case, and compressed."""
        children = {child.plain_name: child for child in reversed(self.children())}
        for name, _, rest in (path.lower().partition("/") for path in paths):
            if name in children and (found := children[name].find(rest) if rest else children[name]):
                return found
        return None

    def require(self, *paths: str) -> Entry:
        """As `find`, for a file that the folder's layout cannot do without."""
        found = self.find(*paths)
        if found is None:
            raise self.error(f"found no {' or '.join(paths)}, which the folder's layout needs")
        return found

    def files(self) -> list[Entry]:
        """This file, or every file below this folder."""
        return [file for child in self.children() for file in child.files()] if self.is_folder else [self]

    def error(self, problem: str, line: int | None = None) -> ValueError:
        """The error to raise for a `problem` with this file's content, at a `line` if one is given."""
        return content_error(self.path, problem, line)

    def _top(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, None) as stream:
            return bytes(stream.read(len(_LFS_POINTER)))

    def _refuse_lfs_pointer(self) -> None:
        if len(_LFS_POINTER) < self.size < _LFS_MAX_BYTES and self._top() == _LFS_POINTER:
            raise self.error("this is a Git LFS pointer, not the data. Fetch it with git lfs pull")


def is_path(source: Any) -> bool:
    """Whether `source` names files, and is not data in memory."""
    return isinstance(source, (str, bytes, os.PathLike))


def locate(path: str) -> tuple[Entry, list[str]]:
    """The part of `path` that exists, and the glob patterns that follow it, one for each level."""
    filesystem, inner = resolve(path)
    patterns: list[str] = []
    while (info := filesystem.get_file_info(inner)).type == fs.FileType.NotFound and _WILDCARD.search(inner):
        inner, pattern = posixpath.split(inner)
        patterns.insert(0, pattern)
    if info.type not in (fs.FileType.File, fs.FileType.Directory):
        raise FileNotFoundError(f"there is no file or folder at {redacted(path)!r}")
    found = folder = Entry(filesystem, inner.rstrip("/") or inner, not info.is_file, info.size or 0)
    # The path may lead into a table. A bucket has nothing above it.
    while folder.is_folder and folder.parent.path and ("=" in folder.name or folder.name == "data"):
        folder = folder.parent
        with contextlib.suppress(OSError):  # What is above the path need not be readable.
            markers = filesystem.get_file_info([f"{folder.path}/{name}" for name, _ in _VERSIONED_TABLES.values()])
            folder.refuse_versioned_table({each.base_name for each in markers if each.type == fs.FileType.Directory})
    return found, patterns


def all_files(path: Any) -> list[Entry]:
    """The files of a file, a folder or a glob, whatever splits their names speak of."""
    return unpacked(matches(*locate(os.fsdecode(path))))


def unpacked(files: list[Entry]) -> list[Entry]:
    """Returns `files`, and raises a ValueError if one is an archive, which cannot be read directly."""
    for file in files:
        if file.name.lower().endswith(_ARCHIVES) or file.plain_name.endswith(_ARCHIVES):
            raise file.error(f"unpack this first. Only files compressed as {', '.join(_CODECS)} are read directly")
    return files


def matches(root: Entry, patterns: list[str]) -> list[Entry]:
    """As `glob`, with each file once. No match is a FileNotFoundError."""
    files = list(dict.fromkeys(glob(root, patterns)))
    if not files:
        raise FileNotFoundError(f"no file matches {posixpath.join(root.path, *patterns)!r}")
    return files


def glob(entry: Entry, patterns: list[str]) -> list[Entry]:
    """The files below `entry` that fit `patterns`, one for each level. A folder that fits gives all its files."""
    if not patterns:
        return entry.files()
    pattern, *rest = patterns
    if pattern == "**":
        return glob(entry, rest) + [file for child in entry.children() for file in glob(child, patterns)]
    fitting = [child for child in entry.children() if fnmatch.fnmatchcase(child.name, pattern)]
    return [file for child in fitting for file in glob(child, rest)]
