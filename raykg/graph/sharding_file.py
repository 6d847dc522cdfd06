"""The `.npz` file that holds a sharding."""

from __future__ import annotations

import os
import secrets
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# The version is the archive's comment, so that the members are exactly the ones that besskge reads and writes.
_FORMAT = b"raykg sharding 1"
# A spoilt header can also claim encryption (RuntimeError), or a bad offset (OSError).
_SIGNS_OF_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError


def write(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Saves the arrays that are not None. The file appears whole or not at all, even after a power cut."""
    draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.npz")
    try:
        np.savez(draft, **{name: array for name, array in arrays.items() if array is not None})
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = _FORMAT
        with draft.open("r+b") as file:  # Windows syncs no read-only file
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that the file holds."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _members(archive, names)
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(f"it is damaged, or no .npz file ({error})") from error


def _members(archive: zipfile.ZipFile, names: Iterable[str]) -> dict[str, Any]:
    if archive.comment not in (_FORMAT, b""):
        raise ValueError(f"its format is {archive.comment!r}, and this raykg reads {_FORMAT!r}; upgrade raykg")
    # A spoilt length turns the next entries into a comment or part of a name, and the types would just seem absent.
    if any(member.comment or not member.filename.endswith(".npy") for member in archive.infolist()):
        raise zipfile.BadZipFile("its directory is spoilt")
    # NumPy uses only these two, and each other decompressor has a kind of error of its own.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise zipfile.BadZipFile("it claims a compression that NumPy does not write")
    return {name: _member(archive, f"{name}.npy") for name in names if f"{name}.npy" in archive.namelist()}


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.hasobject and shape == ():  # how besskge stores an absent array: a pickled None
            return None
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)[()]
