"""The folder that a store goes into, where a preparation that fails must leave nothing and remove nothing else."""

from __future__ import annotations

import contextlib
import re

from raykg.folders import CLAIM, Draft, Folder, sole_writer
from raykg.store.manifest import DATA_FOLDER, MANIFEST

# A folder without a claim is taken for a leftover, and removed, only if it holds nothing else.
_OUR_NAME = re.compile(
    r"scratch-[0-9a-f]{8}|manifest\.json|feature_\d+\.npy"
    r"|(\w+-labels\.\d+|entity-types|sharding\.\w+|[\w-]+\.(by-(head|tail)\.\d+\.\w+|neg_\w+|false_triples))\.arrow"
)


def check_destination(folder: Folder) -> None:
    """Raises a FileExistsError if the folder holds anything but the data of preparations that have not finished."""
    names = folder.visible_names()
    if MANIFEST in names:
        raise FileExistsError(f"{str(folder)!r} holds a store already; remove it first, or choose another folder")
    for name in names:
        if not (DATA_FOLDER.fullmatch(name) and _holds_our_files(folder / name)):
            raise FileExistsError(f"{str(folder)!r} is not empty: it has {name!r}. Choose a new or empty folder")


def new_data_folder(folder: Folder) -> contextlib.AbstractContextManager[Draft]:
    """Claims `folder`, and gives a data folder, which is removed afterwards unless a manifest names it.

    Raises:
        FileExistsError: Another writer is at work in `folder`, or it holds other files.
    """
    return sole_writer(folder, lambda: check_destination(folder), lambda name: _is_published(folder, name))


def _holds_our_files(data: Folder) -> bool:
    names = data.sizes()
    return any(map(CLAIM.fullmatch, names)) or all(map(_OUR_NAME.fullmatch, names))


def _is_published(folder: Folder, name: str) -> bool:
    """An interruption may come just after the manifest has appeared."""
    return MANIFEST in folder.sizes() and name.encode() in folder.read(MANIFEST).to_pybytes()
