"""Reading a store's files, each checked against the manifest."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.folders import Folder, Seal
from raykg.graph.arrow_arrays import to_numpy
from raykg.store.manifest import MANIFEST, Manifest

# An array that is in use in this process is neither fetched nor checked again.
_in_use: weakref.WeakValueDictionary[tuple[Folder, str], NDArray[Any]] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StoreFiles:
    """It pickles to the store's location and its manifest's checksum, so a store that was replaced is noticed."""

    folder: Folder
    checksum: str

    @classmethod
    def open(cls, folder: Folder) -> StoreFiles:
        """Reads the manifest, and checks that every file has its size."""
        manifest = Manifest.read(folder)
        manifest.check_sizes(folder)
        files = cls(folder, manifest.checksum)
        vars(files)["manifest"] = manifest
        return files

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest, which each process reads for itself."""
        return _manifest_again(self.folder, self.checksum)

    @property
    def _data(self) -> Folder:
        return self.folder / self.manifest.data_folder

    def verify(self) -> None:
        """Checks every file's checksum."""
        for name, seal in self.manifest.files.items():
            self._data.read_sealed(name, seal)

    def column(self, name: str) -> pa.Array:
        """Reads a file, checks it, and returns its one column."""
        if name not in self.manifest.files:
            raise self.folder.damaged(MANIFEST, f"it does not list {name!r}")
        return read_column(self._data, name, self.manifest.files[name])

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A file's column, read-only."""
        key = self._data, name
        owner = _in_use.get(key)
        if owner is None:
            array = to_numpy(self.column(name))
            if array.shape != shape:
                raise self._data.damaged(name, f"its shape is {list(array.shape)}, not the manifest's {list(shape)}")
            # Views keep only the array that owns the memory alive, not the ones in between.
            _in_use[key] = owner = array.base if isinstance(array.base, np.ndarray) else array
        return frozen(owner.reshape(shape))

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "checksum": self.checksum}


def read_column(data: Folder, name: str, seal: Seal) -> pa.Array:
    """The one column of a file's one record batch."""
    return pa.ipc.open_file(data.read_sealed(name, seal)).get_batch(0).column(0)


@functools.lru_cache(maxsize=8)
def _manifest_again(folder: Folder, checksum: str) -> Manifest:
    try:
        manifest = Manifest.read(folder)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{folder.describe(MANIFEST)} has gone, or this machine cannot see it. On a cluster, a store must be on "
            "object storage or on a filesystem that every node has at the same path"
        ) from error
    if manifest.checksum != checksum:
        raise ValueError(f"{folder.describe(MANIFEST)} has changed since the store was opened; open it again")
    return manifest
