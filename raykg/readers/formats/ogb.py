"""OGB's ogbl-wikikg2 and ogbl-biokg, as the `ogb` package leaves them on disk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.files import Entry, glob
from raykg.readers.formats.pickles import load_dict
from raykg.readers.ids import Limits, check_count, checked_ids, id_table, labels_by_id, limits
from raykg.readers.interface import EDGE_ROLES, PARTS, ROLES, TYPE_ROLES, Ids, Input, Piece, Skipped
from raykg.readers.messages import blame_rows, blaming, shorten
from raykg.readers.options import Options
from raykg.readers.splits import named_splits
from raykg.readers.tables import as_text


def open_ogb(root: Entry, options: Options) -> Input:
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
