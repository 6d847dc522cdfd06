"""Telling a preparation that is running from one that died.

A running one keeps a file in its data folder, whose name identifies its process, and writes it again every few seconds.
On the same Linux machine the process itself can be looked up. From elsewhere, the file's age has to tell.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from raykg.store.folder import Folder

CLAIM = re.compile(r"running-(?P<machine>[0-9a-f]{16}|unknown)-(?P<pid>\d+)-(?P<started>\d+)")

_RENEWAL_SECONDS = 10
_EXPIRY_SECONDS = 120


class Claim:
    """This process's claim on the data folder `data`."""

    def __init__(self, data: Folder) -> None:
        self._data, self._machine = data, _machine()
        self._name = f"running-{self._machine}-{os.getpid()}-{_start_time(os.getpid()) or 0}"

    def make(self) -> None:
        """Creates the data folder, with the claim in it."""
        self._data.create()
        self._write()

    def withdraw(self) -> None:
        """Removes the claim, and leaves the data."""
        self._data.remove_file(self._name)

    def check_held(self) -> None:
        """Raises a RuntimeError if the claim has been removed, as some of the data then has too."""
        if self._data.modified(self._name) is None:
            raise RuntimeError(
                f"{str(self._data)!r} was removed while it was being written, by hand or by a prepare on another "
                f"machine that had no sign of this one for {_EXPIRY_SECONDS} s; prepare the store again"
            )

    @contextlib.contextmanager
    def kept_fresh(self) -> Iterator[None]:
        """Renews the claim from a thread for the length of the block."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL_SECONDS):
                with contextlib.suppress(OSError):  # The next try may work, and the real work reports a lasting fault.
                    if self._data.modified(self._name) is not None:
                        self._write()

        thread = threading.Thread(target=renew, name="raykg-claim", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def rival_in(self, other: Folder) -> str | None:
        """Who is writing to another data folder and what to do about it, for a message. None if nobody is."""
        now = self._data.modified(self._name)
        if now is None:
            raise FileNotFoundError(f"{self._data.describe(self._name)} was removed as soon as it was written")
        for claim in filter(None, map(CLAIM.fullmatch, other.sizes())):
            pid = int(claim["pid"])
            # This process may have failed to tidy up after an earlier attempt, so for its own claims the age decides.
            if claim["machine"] == self._machine != "unknown" and pid != os.getpid():
                if _start_time(pid) == int(claim["started"]):
                    return f"process {pid} on this machine. Wait for it or end it, or choose another folder"
                continue
            age = now - (other.modified(claim.string) or 0)
            if age < _EXPIRY_SECONDS:
                return (
                    f"it was running {max(age, 0):.0f} s ago. Wait for it, or choose another folder. If it has died, "
                    f"try again in {_EXPIRY_SECONDS - age:.0f} s, or remove {str(other)!r}"
                )
        return None

    def _write(self) -> None:
        with self._data.writing(self._name):
            pass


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
