"""Reads the dicts of NumPy arrays that OGB writes with `torch.save`, and runs nothing that a file names.

This is the allow-list of torch's `weights_only`, without its need for torch 2.5 or later. The allowed names lead to
the substitutes below, not to NumPy's own functions, so a file can only ever describe plain data.
"""

from __future__ import annotations

import io
import pickle
import re
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg.readers.files import Entry

_ZIP_MAGIC = b"PK"
_PICKLES_BEFORE_DATA = 3  # In torch's older format: a magic number, a version and facts about the machine.


def load_dict(file: Entry, keys: Collection[str], under: str | None = None) -> dict[str, Any]:
    """The values in `file` of those `keys` that it has, at its top or in the dict `under` another key."""
    with file.open_seekable() as source:
        try:
            saved = _unpickle(io.BufferedReader(source))
            saved = saved if under is None else saved[under]
            return {key: _value(saved[key]) for key in keys if key in saved}
        except MemoryError:
            raise
        except Exception as error:  # Damaged pickles raise nearly every kind.
            raise file.error(f"could not be read as a dict of NumPy arrays from torch.save: {error!r}") from error


def _unpickle(stream: io.BufferedReader) -> Any:
    if stream.peek().startswith(_ZIP_MAGIC):
        archive = zipfile.ZipFile(stream)
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Unpickler(archive.open(name)).load()
    for _ in range(_PICKLES_BEFORE_DATA):
        _Unpickler(stream).load()
    return _Unpickler(stream).load()


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufUO]\d+", code):
            raise pickle.UnpicklingError(f"the dtype {code} is not allowed")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """An array that is built only if it is wanted: a split's candidates take gigabytes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def build(self) -> NDArray[Any]:
        _, shape, kind, is_fortran, data = self.state
        if kind.dtype.hasobject:
            return np.array(data, object).reshape(shape)
        return np.frombuffer(_bytes(data), kind.dtype).reshape(shape, order="F" if is_fortran else "C")


def _scalar(kind: _Dtype, data: str | bytes) -> Any:
    return np.frombuffer(_bytes(data), kind.dtype).item()


def _spelled_bytes(text: str = "", encoding: str = "latin1") -> str:
    """Pickle's second protocol spells bytes as Latin-1 text. `_bytes` converts those that are wanted."""
    return text


def _bytes(data: str | bytes) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else data


def _value(saved: Any) -> Any:
    return saved.build() if isinstance(saved, _Array) else saved


_ALLOWED = {
    "_codecs.encode": _spelled_bytes,
    "__builtin__.bytes": _spelled_bytes,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.")  # NumPy 2 moved it.
        if known not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return _ALLOWED[known]
