"""OGB's ogbl-wikikg2, ogbl-biokg and WikiKG90Mv2, as the `ogb` package leaves them on disk.

The splits are pickles, which are read as safely as by torch's `weights_only`, but without torch 2.5 or later. Only a
few of NumPy's names are allowed, and they lead to the substitutes below, so a file can only describe plain data.
"""

from __future__ import annotations

import io
import itertools
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.files import Entry, glob
from raykg.readers.formats.npy import NpyFile, row_ranges
from raykg.readers.ids import Limits, check_count, checked_ids, id_table, labels_by_id, limits
from raykg.readers.interface import (
    EDGE_ROLES,
    PARTS,
    ROLES,
    TYPE_ROLES,
    Ids,
    Input,
    Piece,
    Skipped,
    blame_rows,
    blaming,
    shorten,
)
from raykg.readers.options import FileOptions
from raykg.readers.splits import named_splits
from raykg.readers.tables import as_text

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


def open_ogb(root: Entry, options: FileOptions) -> Input:
    """The splits in a dataset's folder, with its counts, labels, types and candidates."""
    trains = glob(root, ["split", "*", "train.pt"]) or glob(root, ["split", "*", "split_dict.pt"])
    if len(trains) != 1:
        raise root.error(f"expected one split/*/train.pt in an OGB folder, found {[file.path for file in trains]}")
    type_counts = _type_counts(root)
    ids = _typed_ids(root, type_counts) if type_counts else _untyped_ids(root)
    if names := root.find("mapping/relidx2relname.csv") or root.find("mapping/reltype2relid.csv"):
        ids = replace(ids, n_relation=len(_labels(names)), relation_labels=partial(_labels, names))

    if trains[0].name == "train.pt":
        files = named_splits(trains[0].folder, "{}.pt")
        splits = {
            part: PickledSplit(each.path, each.size, each, None, limits(ids), type_counts)
            for part, each in files.items()
        }
        has_candidates = {(part, role) for part in splits if part != "train" for role in EDGE_ROLES}
    else:  # OGB's DatasetSaver puts all splits in one file, with or without candidates.
        (file,), keys = trains, load_dict(trains[0], PARTS)
        splits = {part: PickledSplit(file.path, file.size, file, part, limits(ids), type_counts) for part in keys}
        has_candidates = {(part, role) for part in keys for role in EDGE_ROLES if f"{role}_neg" in keys[part]}
    heads, tails = (
        {part: partial(split.candidates, role) for part, split in splits.items() if (part, role) in has_candidates}
        for role in EDGE_ROLES
    )
    pieces = {"train": [], **{part: [split] for part, split in splits.items()}}
    return Input(root.path, pieces, replace(ids, neg_heads=heads, neg_tails=tails))


@dataclass(frozen=True)
class PickledSplit(Piece):
    """A pickle, or what it has under `key`. With `type_counts`, its entity ids are local to their types."""

    file: Entry
    key: str | None
    limits: Limits
    type_counts: Mapping[str, int]

    def candidates(self, role: str) -> NDArray[np.int32]:
        """int32 [triple, candidate]: the global ids to rank the "head" or the "tail" against."""
        key = f"{role}_neg"
        return self._global(key, self._load({role: 1, key: 2}), role)

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        saved = self._load(dict.fromkeys(ROLES, 1))
        head, tail = (self._global(role, saved, role) for role in ("head", "tail"))
        yield id_table([head, saved["relation"], tail], self.limits, blame_rows(self.name))

    def _load(self, n_axes: Mapping[str, int]) -> dict[str, Any]:
        """The arrays named in `n_axes`, and the types. All have a row for each triple."""
        saved = load_dict(self.file, [*n_axes, *TYPE_ROLES], self.key)
        for key, ndim in n_axes.items():
            if not isinstance(saved.get(key), np.ndarray) or saved[key].ndim != ndim:
                raise self.file.error(f"expected a {ndim}-dimensional NumPy array named {key!r}")
        if [key in saved for key in TYPE_ROLES] != [bool(self.type_counts)] * 2:
            raise self.file.error("head_type, tail_type and the folder's raw/num-node-dict.csv.gz must come together")
        lengths = {key: len(values) for key, values in saved.items()}
        if len(set(lengths.values())) > 1:
            raise self.file.error(f"the numbers of rows differ: {lengths}")
        return saved

    def _global(self, key: str, saved: Mapping[str, Any], role: str) -> NDArray[np.int32]:
        """The entities in `saved[key]`, which are of the type of `role`."""
        blame = blame_rows(self.name)
        if not self.type_counts:
            return checked_ids(key, saved[key], self.limits[0], blame)
        with blaming(self.name):
            names = as_text(f"{role}_type", saved[f"{role}_type"])
        types = pc.index_in(names, pa.array(self.type_counts, pa.large_string()))
        if types.null_count:
            row = pc.index(types.is_null(), True).as_py()
            raise blame(f"the type {shorten(names[row].as_py())} is not in raw/num-node-dict.csv.gz", row)
        counts = np.array(list(self.type_counts.values()), np.int32)
        ids = checked_ids(key, saved[key], counts[types.to_numpy()], blame)
        by_triple = ids.T
        by_triple += (np.cumsum(counts, dtype=np.int32) - counts)[types.to_numpy()]
        return ids


def _type_counts(root: Entry) -> dict[str, int]:
    """The entities of each type, in order of name, which is the order that OGB's own examples number them in."""
    file = root.find("raw/num-node-dict.csv", "raw/num_nodes_dict.npz")
    if file is None:
        return {}
    table = _read_npz(file) if file.name.endswith(".npz") else _read_csv(file)
    with blaming(file.path):
        counts = {name: _only_count(table[name], f"entities of type {name!r}") for name in sorted(table.column_names)}
        check_count(sum(counts.values()), "entities")
    return counts


def _typed_ids(root: Entry, counts: Mapping[str, int]) -> Ids:
    files = {kind: file for kind in counts if (file := root.find(f"mapping/{kind}_entidx2name.csv"))}
    return Ids(
        n_entity=sum(counts.values()),
        entity_labels=partial(_typed_labels, files, counts) if len(files) == len(counts) else None,
        type_offsets=dict(zip(counts, itertools.accumulate(counts.values(), initial=0))),
    )


def _untyped_ids(root: Entry) -> Ids:
    count, names = None, root.find("mapping/nodeidx2entityid.csv")
    if file := root.find("raw/num-node-list.csv", "raw/data.npz"):
        key = "num_nodes_list"
        table = (
            _read_npz(file, key) if file.name.endswith(".npz") else _read_csv(file, csv.ReadOptions(column_names=[key]))
        )
        with blaming(file.path):
            count = _only_count(table[key], "entities")
    elif names:
        count = len(_labels(names))
    return Ids(n_entity=count, entity_labels=partial(_labels, names, count) if names else None)


def _only_count(column: pa.ChunkedArray, what: str) -> int:
    return check_count(column[0].as_py() if len(column) == 1 else column.to_pylist(), what)


def _typed_labels(files: Mapping[str, Entry], counts: Mapping[str, int]) -> pa.LargeStringArray:
    # The type is part of the label, because biokg's diseases and side effects draw on the same names.
    labels = {f"{kind}:": _labels(file, counts[kind]) for kind, file in files.items()}
    return pa.concat_arrays([pc.utf8_replace_slice(names, 0, 0, prefix) for prefix, names in labels.items()])


def _labels(file: Entry, count: int | None = None) -> pa.LargeStringArray:
    types = csv.ConvertOptions(column_types={"id": pa.int64(), "label": pa.large_string()}, null_values=[])
    table = _read_csv(file, csv.ReadOptions(column_names=["id", "label"], skip_rows=1), types)
    if count not in (None, len(table)):
        raise file.error(f"found {len(table)} labels for {count} entities")
    return labels_by_id(table["id"].to_numpy(), table["label"], lambda problem, row: file.error(problem, row + 2))


def _read_csv(file: Entry, read: csv.ReadOptions = None, convert: csv.ConvertOptions = None) -> pa.Table:
    with file.reading_as("CSV"), file.open() as stream:
        return csv.read_csv(stream, read, convert_options=convert)


def _read_npz(file: Entry, *keys: str) -> pa.Table:
    """The arrays named `keys`, or all of them."""
    with file.open_seekable() as source:
        try:
            with np.load(source, allow_pickle=False) as arrays:
                return pa.table({key: arrays[key] for key in keys or arrays})
        except Exception as error:  # A damaged archive raises whatever the decompressor that it names does.
            raise file.error(f"could not be read as NumPy's counts of nodes: {error!r}") from error


_COUNTS = ("num_entities", "num_relations")


def open_wikikg90m(root: Entry, options: FileOptions) -> Input:
    """The train and valid splits in the dataset's folder, with the counts in `meta.pt` if it is there."""
    processed = root.find("processed") or root.folder
    ids = Ids()
    if meta := (processed.parent if processed.plain_name == "processed" else processed).find("meta.pt"):
        saved = load_dict(meta, _COUNTS)
        with blaming(meta.path):
            ids = Ids(check_count(saved.get(_COUNTS[0]), "entities"), check_count(saved.get(_COUNTS[1]), "relations"))

    splits = {"train": [NpyFile.open(processed.require("train_hrt.npy") if root.is_folder else root, 3)]}
    if root.is_folder and (processed.find("val_hr.npy") or processed.find("val_t.npy")):
        queries = NpyFile.open(processed.require("val_hr.npy"), 2)
        tails = NpyFile.open(processed.require("val_t.npy"), 1)
        splits["valid"] = [queries, tails]
        if queries.n_row != tails.n_row:
            raise tails.file.error(f"found {tails.n_row} tails for the {queries.n_row} rows of val_hr.npy")
    return Input(root.path, {part: row_ranges(arrays, options, ids) for part, arrays in splits.items()}, ids)
