"""The folder that a store goes into, where a preparation that fails must leave nothing and remove nothing else."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterator

from raykg.store.folder import Folder
from raykg.store.manifest import DATA_FOLDER, MANIFEST

# Only a folder that holds nothing else is taken for a leftover, and removed.
_OUR_NAME = re.compile(
    r"scratch-[0-9a-f]{8}|manifest\.json"
    r"|((entity|relation)-labels\.\d+|sharding\.\w+|[\w-]+\.(by-(head|tail)\.\d+\.\w+|neg_heads|neg_tails))\.arrow"
)


def leftovers(folder: Folder) -> list[str]:
    """The data folders of preparations that never finished. Anything else there is refused."""
    names = folder.sizes()
    if MANIFEST in names:
        raise FileExistsError(f"{str(folder)!r} holds a store already; remove it first, or choose another folder")
    for name in names:
        is_ours = DATA_FOLDER.fullmatch(name) and all(map(_OUR_NAME.fullmatch, (folder / name).sizes()))
        if not (is_ours or name.startswith(".") or name == "lost+found"):
            raise FileExistsError(f"{str(folder)!r} is not empty: it has {name!r}. Choose a new or empty folder")
    return list(filter(DATA_FOLDER.fullmatch, names))


@contextlib.contextmanager
def new_data_folder(folder: Folder) -> Iterator[str]:
    """Its name is new, so tasks left over from an earlier attempt cannot write into it. On failure it is removed."""
    for name in leftovers(folder):
        (folder / name).remove()
    name = f"data-{secrets.token_hex(8)}"
    (folder / name).create()
    try:
        yield name
    except BaseException:
        with contextlib.suppress(OSError):
            if not _is_published(folder, name):
                (folder / name).remove()
        raise


def _is_published(folder: Folder, name: str) -> bool:
    """An interruption may come just after the manifest has appeared."""
    return MANIFEST in folder.sizes() and name.encode() in folder.read(MANIFEST).to_pybytes()
