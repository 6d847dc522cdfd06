"""A host table's save: one `.npz` file, so that one rename commits the rows, their sums and the caller's state.

It is written and read a block at a time, and the zip format keeps a checksum of each member.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from raykg.folders import Folder, sole_writer
from raykg.kernels.kernel import Array
from raykg.train.host_rows import BLOCK_BYTES, HostRows

FORMAT_VERSION = 1

_FILE, _SETTINGS, _STATE = "raykg-table.npz", "settings.json", "state.pt"


def save(location: str | os.PathLike[str], table: HostRows, optimizer: str, state: Any) -> None:
    """Writes the file whole or not at all, in place of any earlier one."""
    n_entity, dim = table.weight.shape
    settings = {"format_version": FORMAT_VERSION, "n_entity": n_entity, "dim": dim, "optimizer": optimizer}
    packed = _packed(state)
    with sole_writer(Folder.at(location), lambda: None) as draft:
        with draft.files.writing(_FILE) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_SETTINGS), json.dumps(settings))
            archive.writestr(zipfile.ZipInfo(_STATE), packed)
            for name, array in _arrays(table).items():
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                    for block in table.blocks(array):
                        member.write(block.data)
        draft.publish(_FILE)


def load(location: str | os.PathLike[str], table: HostRows, optimizer: str, grow: bool) -> Any:
    """Fills the top of `table`, and returns the caller's state. All of the file is checked before any row changes."""
    folder = Folder.at(location)
    if folder.modified(_FILE) is None:
        raise FileNotFoundError(f"{str(folder)!r} holds no save of a HostEmbedding: it has no {_FILE}")
    with folder.reading(_FILE) as file:
        with _reporting_damage(folder):
            archive = zipfile.ZipFile(file)
            settings = json.loads(archive.read(_SETTINGS))
        _check_fits(folder, settings, table.weight.shape, optimizer, grow)
        with _reporting_damage(folder):
            packed = archive.read(_STATE)
            for name in _arrays(table):
                with archive.open(name) as member:
                    while member.read(BLOCK_BYTES):  # At the end, this compares the checksum.
                        pass
        state = _unpacked(packed)
        for name, array in _arrays(table).items():
            with archive.open(name) as member:
                npy.read_magic(member)
                npy.read_array_header_1_0(member)
                for block in table.blocks(array[: settings["n_entity"]]):
                    block[:] = np.frombuffer(member.read(len(block)), np.uint8)
    return state


@contextlib.contextmanager
def _reporting_damage(folder: Folder) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise folder.damaged(_FILE, str(error) or "it ends too soon") from error


def _check_fits(folder: Folder, saved: dict[str, Any], shape: tuple[int, ...], optimizer: str, grow: bool) -> None:
    where = f"the save in {str(folder)!r}"
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{where} has format {saved['format_version']}, and this raykg reads {FORMAT_VERSION}; upgrade raykg"
        )
    for name, own in ("dim", shape[1]), ("optimizer", optimizer):
        if saved[name] != own:
            raise ValueError(f"{where} has {name}={saved[name]!r}, and this table {own!r}; make the table with that")
    rows = f"{where} has {saved['n_entity']:,} rows, and this table {shape[0]:,}"
    if saved["n_entity"] > shape[0]:
        raise ValueError(f"{rows}; a table can grow, but not shrink")
    if saved["n_entity"] < shape[0] and not grow:
        raise ValueError(f"{rows}; if the graph has grown and kept its ids, pass grow=True")


def _arrays(table: HostRows) -> dict[str, Array]:
    return {"weight.npy": table.weight, "sums.npy": table.sums}


def _packed(state: Any) -> bytes:
    """A state that could not be loaded is refused now, while the caller still has it."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        _unpacked(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "state may hold only tensors, Python's numbers, strings and None, in dicts, lists and tuples, so that "
            "loading it runs no code. Give state_dict() for a loader, module or optimizer, and tensors for NumPy's "
            "arrays and numbers"
        ) from error
    return file.getvalue()


def _unpacked(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
