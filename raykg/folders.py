"""Folders, local or on object storage, which one writer at a time fills whole or not at all.

A writer works in a *draft*, a subfolder with a new random name, and publishes its files once all are complete. It keeps
a *claim* there: an empty file whose name identifies its process, and which it writes again every few seconds. That
tells a running writer from one that died. On the same Linux machine the process itself can be looked up; from
elsewhere, the claim's age has to tell. Every failure names its file.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import posixpath
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from raykg.locations import resolve

CLAIM = re.compile(r"running-(?P<machine>[0-9a-f]{16}|unknown)-(?P<pid>\d+)-(?P<started>\d+)")

_LASTING, _PASSING = "data-", ".raykg-"  # how the names of drafts begin; readers pass over a hidden folder
_DRAFT = re.compile(r"(data|\.raykg)-[0-9a-f]{16}")
_RENEWAL_SECONDS = 10
_EXPIRY_SECONDS = 120
_ATTEMPTS = 6
_LONGEST_PAUSE_SECONDS = 0.4
_BYTES_AT_A_TIME = 16 << 20
# Windows cannot open a folder, and some network filesystems cannot sync one.
_CANNOT_SYNC_FOLDERS = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP}


class FileChecksum(NamedTuple):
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

    def visible_names(self) -> list[str]:
        """What is directly inside, without hidden names and the lost+found of a mount point."""
        return [name for name in self.sizes() if not name.startswith(".") and name != "lost+found"]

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

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[pa.NativeFile]:
        """Opens a file for reading."""
        with _naming("read", self.describe(name)), self._filesystem.open_input_file(self._path(name)) as file:
            yield file

    def read(self, name: str, start: int = 0, size: int | None = None) -> pa.Buffer:
        """A copy of a file's bytes, or of some of them."""
        with self.reading(name) as file:
            file.seek(start)
            return file.read_buffer(size)

    def read_verified(self, name: str, checksum: FileChecksum) -> pa.Buffer:
        """An intact file: mapped if it is local, and else fetched."""
        if self.uri is None:
            with _naming("read", self.describe(name)), pa.memory_map(self._path(name)) as file:
                content = file.read_buffer()
        else:
            content = self.read(name)
        self.check_size(name, content.size, checksum)
        self.check_hash(name, content, checksum)
        return content

    def check_hash(self, name: str, content: Any, checksum: FileChecksum) -> None:
        """Raises a ValueError unless a file's `content` has the hash in `checksum`."""
        if hashlib.sha256(content).hexdigest() != checksum.sha256:
            raise self.damaged(name, "its checksum is not the manifest's")

    def check_size(self, name: str, size: int | None, checksum: FileChecksum) -> None:
        """Raises a ValueError unless `size`, which is None for a missing file, is the one in `checksum`."""
        if size != checksum.size:
            raise self.damaged(
                name, "it is missing" if size is None else f"it has {size:,} bytes, not {checksum.size:,}"
            )

    def damaged(self, name: str, problem: str) -> ValueError:
        """The error to raise for a damaged file."""
        return ValueError(f"{self.describe(name)} is damaged: {problem}. Copy it again, or make it anew")

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[pa.NativeFile]:
        """Opens a file for writing, and replaces any that has its name."""
        with _naming("write", self.describe(name)), self._filesystem.open_output_stream(self._path(name), None) as file:
            yield file

    def write_arrow(self, name: str, batch: pa.RecordBatch) -> FileChecksum:
        """Writes an Arrow file, all the way to the disk, and returns its checksum."""
        with self.writing(name) as file:
            sink = _HashingSink(file)
            with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema) as writer:
                writer.write_batch(batch)
        self.sync(name)
        return sink.checksum

    def move_in(self, source: Folder, name: str) -> None:
        """Takes a file from another folder of this filesystem. It appears here whole or not at all."""
        try:
            with _naming("write", self.describe(name)):
                self._filesystem.move((source / name).path, self._path(name))
        except OSError:
            # S3 has no rename. A move is one request for a copy, which it refuses above 5 GiB.
            if self.uri is None or source.modified(name) is None:
                raise
            self._upload(source, name)
            source.remove_file(name)
        self.sync()

    def _upload(self, source: Folder, name: str) -> None:
        """Object storage shows an upload once it is closed, and pyarrow closes one that has failed too."""
        before = self.sizes().get(name), self.modified(name)
        try:
            with source.reading(name) as original, self.writing(name) as copy:
                while block := original.read_buffer(_BYTES_AT_A_TIME):
                    copy.write(block)
        except BaseException:
            with contextlib.suppress(OSError):
                if (self.sizes().get(name), self.modified(name)) != before:
                    self.remove_file(name)
            raise

    def sync(self, name: str = "") -> None:
        """Makes a local file, or without `name` this folder's list of files, survive a power cut."""
        if self.uri is None:
            with _naming("write", self.describe(name)):
                try:
                    _sync(self._path(name), os.O_RDWR if name else os.O_RDONLY)  # Windows syncs no read-only file
                except OSError as error:
                    if name or error.errno not in _CANNOT_SYNC_FOLDERS:
                        raise


class Draft:
    """A writer's own subfolder, which `sole_writer` gives.

    Attributes:
        name: The subfolder's name. It is new, so tasks left over from an earlier attempt cannot write into it.
        files: The subfolder.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        self.name, self.files = name, folder / name
        self._folder, self._machine = folder, _machine()
        self._claim = f"running-{self._machine}-{os.getpid()}-{_start_time(os.getpid()) or 0}"

    @property
    def is_held(self) -> bool:
        """Whether the claim is still there. If it has been removed, some of the files have too."""
        return self.files.modified(self._claim) is not None

    def check_held(self) -> None:
        """Raises a RuntimeError unless the claim is still there."""
        if not self.is_held:
            raise RuntimeError(
                f"{str(self.files)!r} was removed while it was being written, by hand or by a writer on another "
                f"machine that had no sign of this one for {_EXPIRY_SECONDS} s; write it again"
            )

    def publish(self, *names: str) -> None:
        """Syncs files to disk, and then moves them in turn into the folder, where each replaces any of its name."""
        self.check_held()
        for name in names:
            self.files.sync(name)
        self.files.sync()
        for name in names:
            self._folder.move_in(self.files, name)

    @contextlib.contextmanager
    def claimed(self, check: Callable[[], None], patience: float) -> Iterator[list[str]]:
        """Holds the only live claim in the folder, and gives the names of the other drafts, which are dead."""
        others, done = self._wait_for_turn(check, patience), threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL_SECONDS):
                with contextlib.suppress(OSError):  # The next try may work, and the real work reports a lasting fault.
                    if self.is_held:
                        self._write_claim()

        thread = threading.Thread(target=renew, name="raykg-claim", daemon=True)
        thread.start()
        try:
            yield others
        finally:
            done.set()
            thread.join()

    def withdraw(self) -> None:
        """Removes the claim, and leaves the files."""
        self.files.remove_file(self._claim)

    def _wait_for_turn(self, check: Callable[[], None], patience: float) -> list[str]:
        """Each writer claims first and looks second, so of two at least one sees the other.

        If both do, both step back for a random time. This needs no lock, which object storage does not have.
        """
        deadline, attempts = time.monotonic() + patience, 0
        while True:
            attempts += 1
            is_last = attempts >= _ATTEMPTS and time.monotonic() >= deadline
            try:
                self.files.create()
                self._write_claim()
                others = [name for name in self._folder.sizes() if _DRAFT.fullmatch(name) and name != self.name]
                rival = next(filter(None, map(self._rival_in, others)), None)
            except FileNotFoundError:  # A rival took the new draft for a leftover, just before it held a claim.
                if is_last:
                    raise
            else:
                check()  # A draft may have no claim because it has just been published.
                if rival is None:
                    return others
                if is_last:
                    raise FileExistsError(rival)
            self.files.remove()
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))  # Programs may seed `random` alike.

    def _rival_in(self, name: str) -> str | None:
        """A message that says who is writing to another draft, and what to do about it. None if nobody is."""
        now, other = self.files.modified(self._claim), self._folder / name
        if now is None:
            raise FileNotFoundError(f"{self.files.describe(self._claim)} was removed as soon as it was written")
        busy = f"another {'prepare' if name.startswith(_LASTING) else 'save'} is writing to {str(self._folder)!r}"
        for claim in filter(None, map(CLAIM.fullmatch, other.sizes())):
            pid = int(claim["pid"])
            # This process may have failed to tidy up after an earlier attempt, so for its own claims the age decides.
            if claim["machine"] == self._machine != "unknown" and pid != os.getpid():
                if _start_time(pid) == int(claim["started"]):
                    return f"{busy}: process {pid} on this machine. Wait for it or end it, or choose another folder"
                continue
            age = now - (other.modified(claim.string) or 0)
            if age < _EXPIRY_SECONDS:
                return (
                    f"{busy}: it was running {max(age, 0):.0f} s ago. Wait for it, or choose another folder. If it has "
                    f"died, try again in {_EXPIRY_SECONDS - age:.0f} s, or remove {str(other)!r}"
                )
        return None

    def _write_claim(self) -> None:
        with self.files.writing(self._claim):
            pass


@contextlib.contextmanager
def sole_writer(
    folder: Folder, check: Callable[[], None], is_published: Callable[[str], bool] | None = None, patience: float = 0
) -> Iterator[Draft]:
    """Keeps other writers out of `folder`, removes the drafts of dead ones, and gives a draft for the block.

    Args:
        folder: Where to publish. It is made if it is missing.
        check: Raises if what is in the folder must not be written over. It is called before and after the claim.
        is_published: For a draft whose files stay where they are, as a store's do: tells from a draft's name whether a
            published file refers to it. Any other draft is removed after the block, with what it still holds.
        patience: For how many seconds to wait for another writer to finish.

    Raises:
        FileExistsError: Another writer is at work in `folder`.
    """
    check()
    prefix, owner = _LASTING if is_published else _PASSING, os.getpid()
    draft = Draft(folder, prefix + secrets.token_hex(8))

    def stays(name: str) -> bool:
        return name.startswith(_LASTING) and (is_published is None or is_published(name))

    try:
        with draft.claimed(check, patience) as others:
            for name in others:
                if not stays(name):
                    (folder / name).remove()
            yield draft
    finally:
        if os.getpid() == owner:  # A forked child leaves its parent's work alone.
            with contextlib.suppress(OSError):
                if stays(draft.name):
                    draft.withdraw()
                else:
                    draft.files.remove()


def _machine() -> str:
    """A name that is the same for processes that can look each other up by id, and "unknown" off Linux."""
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
        user = os.stat("/proc/self").st_uid  # Linux can hide other users' processes.
    except OSError:
        return "unknown"
    return hashlib.sha256(f"{boot} {namespace} {user}".encode()).hexdigest()[:16]


def _start_time(pid: int) -> int | None:
    """When a live process started, in clock ticks, which tells it from a later one with the same id."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if status[0] == b"Z" else int(status[19])


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _HashingSink:
    closed = False

    def __init__(self, file: pa.NativeFile) -> None:
        self._file, self._size, self._hash = file, 0, hashlib.sha256()

    def write(self, data: Any) -> None:
        self._size += self._file.write(data)
        self._hash.update(data)

    @property
    def checksum(self) -> FileChecksum:
        return FileChecksum(self._size, self._hash.hexdigest())


@contextlib.contextmanager
def _naming(action: str, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise type(error)(f"cannot {action} {what}: {error}") from error
        raise OSError(error.errno, f"cannot {action} {what}: {os.strerror(error.errno)}") from error
