"""Files in a folder, local or on object storage. Every failure names its file."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from raykg.readers.locations import resolve

# Windows cannot open a folder, and some network filesystems cannot sync one.
_CANNOT_SYNC_FOLDERS = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP}


class Seal(NamedTuple):
    """What a file must be to count as intact."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Folder:
    """A folder's location. It pickles small, and means the same in any process, whatever its working directory."""

    uri: str | None = field(repr=False)  # may hold a secret key
    path: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Folder:
        """The folder at a local path, or at a URI that pyarrow knows."""
        text = os.fsdecode(location)
        filesystem, path = resolve(text)
        return cls(None if isinstance(filesystem, fs.LocalFileSystem) else text, path.rstrip("/") or path)

    def __truediv__(self, name: str) -> Folder:
        return replace(self, path=self._path(name))

    def __str__(self) -> str:
        """Without the URI's keys and options."""
        return self.path if self.uri is None else f"{urlsplit(self.uri).scheme}://{self.path}"

    def describe(self, name: str) -> str:
        """A file's location, quoted for a message."""
        return repr(str(self / name))

    @property
    def _filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.uri is None else resolve(self.uri)[0]

    def _path(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def sizes(self) -> dict[str, int | None]:
        """What is directly inside, with None for a folder. A folder that does not exist is empty."""
        with _naming("list", repr(str(self))):
            if self._filesystem.get_file_info(self.path).is_file:
                raise NotADirectoryError("it is a file, not a folder")
            found = self._filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {info.base_name: info.size for info in found}

    def modified(self, name: str) -> float | None:
        """When a file was last written, in seconds by the storage's own clock, or None if there is no such file."""
        with _naming("read", self.describe(name)):
            info = self._filesystem.get_file_info(self._path(name))
        return info.mtime_ns / 1e9 if info.is_file else None

    def create(self) -> None:
        """Makes this folder and its parents, if they are missing."""
        if self.uri is None or self._filesystem.type_name != "s3":  # S3 has no folders
            with _naming("create", repr(str(self))):
                self._filesystem.create_dir(self.path)

    def remove(self) -> None:
        """Removes this folder with everything in it, if it is there."""
        with _naming("remove", repr(str(self))), contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_dir(self.path)

    def remove_file(self, name: str) -> None:
        """Removes a file, if it is there."""
        with _naming("remove", self.describe(name)), contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(self._path(name))

    def read(self, name: str, start: int = 0, size: int | None = None) -> pa.Buffer:
        """A copy of a file's bytes, or of some of them."""
        with _naming("read", self.describe(name)), self._filesystem.open_input_file(self._path(name)) as file:
            file.seek(start)
            return file.read_buffer(size)

    def read_sealed(self, name: str, seal: Seal) -> pa.Buffer:
        """An intact file: mapped if it is local, and else fetched."""
        if self.uri is None:
            with _naming("read", self.describe(name)), pa.memory_map(self._path(name)) as file:
                content = file.read_buffer()
        else:
            content = self.read(name)
        self.check_size(name, content.size, seal)
        if hashlib.sha256(content).hexdigest() != seal.sha256:
            raise self.damaged(name, "its checksum is not the manifest's")
        return content

    def check_size(self, name: str, size: int | None, seal: Seal) -> None:
        """Raises a ValueError unless `size`, which is None for a missing file, is the sealed one."""
        if size != seal.size:
            raise self.damaged(name, "it is missing" if size is None else f"it has {size:,} bytes, not {seal.size:,}")

    def damaged(self, name: str, problem: str) -> ValueError:
        """The error to raise for a damaged file."""
        return ValueError(f"{self.describe(name)} is damaged: {problem}. Copy or prepare the store again")

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[pa.NativeFile]:
        """Opens a file for writing, and replaces any that has its name."""
        with _naming("write", self.describe(name)), self._filesystem.open_output_stream(self._path(name), None) as file:
            yield file

    def write_sealed(self, name: str, batch: pa.RecordBatch) -> Seal:
        """Writes an Arrow file, all the way to the disk."""
        with self.writing(name) as file:
            sink = _SealingSink(file)
            with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema) as writer:
                writer.write_batch(batch)
        self.sync(name)
        return sink.seal

    def move_in(self, source: Folder, name: str) -> None:
        """Takes a file from another folder of this filesystem. It appears here whole or not at all."""
        with _naming("write", self.describe(name)):
            self._filesystem.move((source / name).path, self._path(name))
        self.sync()

    def sync(self, name: str = "") -> None:
        """Makes a local file, or without `name` this folder's list of files, survive a power cut."""
        if self.uri is None:
            with _naming("write", self.describe(name)):
                try:
                    _sync(self._path(name), os.O_RDWR if name else os.O_RDONLY)  # Windows syncs no read-only file
                except OSError as error:
                    if name or error.errno not in _CANNOT_SYNC_FOLDERS:
                        raise


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _SealingSink:
    closed = False

    def __init__(self, file: pa.NativeFile) -> None:
        self._file, self._size, self._hash = file, 0, hashlib.sha256()

    def write(self, data: Any) -> None:
        self._size += self._file.write(data)
        self._hash.update(data)

    @property
    def seal(self) -> Seal:
        return Seal(self._size, self._hash.hexdigest())


@contextlib.contextmanager
def _naming(action: str, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise type(error)(f"cannot {action} {what}: {error}") from error
        raise OSError(error.errno, f"cannot {action} {what}: {os.strerror(error.errno)}") from error
