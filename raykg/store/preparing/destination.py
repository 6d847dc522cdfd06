"""The folder that a store goes into, where a preparation that fails must leave nothing and remove nothing else."""

from __future__ import annotations

import contextlib
import os
import random
import re
import secrets
import time
from collections.abc import Iterator
from contextvars import ContextVar

from raykg.store.folder import Folder
from raykg.store.manifest import DATA_FOLDER, MANIFEST
from raykg.store.preparing.claims import CLAIM, Claim

# A folder without a claim is taken for a leftover, and removed, only if it holds nothing else.
_OUR_NAME = re.compile(
    r"scratch-[0-9a-f]{8}|manifest\.json"
    r"|(\w+-labels\.\d+|entity-types|sharding\.\w+|[\w-]+\.(by-(head|tail)\.\d+\.\w+|neg_heads|neg_tails))\.arrow"
)
_ATTEMPTS = 6
_LONGEST_PAUSE_SECONDS = 0.4

_own_claim: ContextVar[Claim | None] = ContextVar("claim", default=None)


def leftovers(folder: Folder) -> list[str]:
    """The data folders of preparations that have not finished.

    Raises:
        FileExistsError: The folder holds anything else.
        RuntimeError: The caller is inside `new_data_folder`, and its data folder has been removed.
    """
    names = folder.sizes()
    if MANIFEST in names:
        raise FileExistsError(f"{str(folder)!r} holds a store already; remove it first, or choose another folder")
    for name in names:
        is_ours = DATA_FOLDER.fullmatch(name) and _holds_our_files(folder / name)
        if not (is_ours or name.startswith(".") or name == "lost+found"):
            raise FileExistsError(f"{str(folder)!r} is not empty: it has {name!r}. Choose a new or empty folder")
    claim = _own_claim.get()
    if claim is not None:
        claim.check_held()
    return list(filter(DATA_FOLDER.fullmatch, names))


@contextlib.contextmanager
def new_data_folder(folder: Folder) -> Iterator[str]:
    """Claims `folder`, removes what dead preparations left there, and gives the name of a data folder to write into.

    The name is new, so tasks left over from an earlier attempt cannot write into it. On failure the folder is removed.

    Raises:
        FileExistsError: Another preparation is writing to `folder`, or it holds other files.
    """
    leftovers(folder)
    name, owner = f"data-{secrets.token_hex(8)}", os.getpid()
    claim = Claim(folder / name)
    try:
        dead = _wait_for_turn(folder, name, claim)
        with claim.kept_fresh():
            for other in dead:
                (folder / other).remove()
            token = _own_claim.set(claim)
            try:
                yield name
            finally:
                _own_claim.reset(token)
    finally:
        if os.getpid() == owner:  # A forked child leaves its parent's work alone.
            with contextlib.suppress(OSError):
                if _is_published(folder, name):
                    claim.withdraw()
                else:
                    (folder / name).remove()


def _wait_for_turn(folder: Folder, name: str, claim: Claim) -> list[str]:
    """Makes the claim, and gives the other data folders once all of them are known to be dead.

    Each preparation claims first and looks second, so of two at least one sees the other. If both do, both step back
    for a random time. This needs no lock, which object storage does not have.
    """
    for attempt in range(_ATTEMPTS):
        if attempt:
            (folder / name).remove()
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))  # Programs may seed `random` alike.
        try:
            claim.make()
            others = [other for other in leftovers(folder) if other != name]
            rival = next(filter(None, (claim.rival_in(folder / other) for other in others)), None)
        except FileNotFoundError:  # A rival took the new folder for a leftover, just before it held a claim.
            if attempt == _ATTEMPTS - 1:
                raise
            continue
        if rival is None:
            leftovers(folder)  # A folder may have no claim because its store has just been published.
            return others
    raise FileExistsError(f"another prepare is writing to {str(folder)!r}: {rival}")


def _holds_our_files(data: Folder) -> bool:
    names = data.sizes()
    return any(map(CLAIM.fullmatch, names)) or all(map(_OUR_NAME.fullmatch, names))


def _is_published(folder: Folder, name: str) -> bool:
    """An interruption may come just after the manifest has appeared."""
    return MANIFEST in folder.sizes() and name.encode() in folder.read(MANIFEST).to_pybytes()
