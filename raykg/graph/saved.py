"""A dataset as a folder of Parquet files. docs/columns-and-ids.md describes the format."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from raykg import checks
from raykg.folders import Draft, Folder, sole_writer
from raykg.graph.whole import WholeGraph
from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns, in_one_piece, to_batch, to_numpy
from raykg.ids.hashing import cached_runs
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, Feature, IdSpace, Vocabulary, checked_types
from raykg.ingest.chunks import ORIGINAL_IDS, Chunk, ChunkedGraph
from raykg.ingest.splitting import EarlierRows
from raykg.locations import redacted, resolve
from raykg.readers.files import is_path
from raykg.readers.interface import EDGE_ROLES, ROLES, extra_column
from raykg.readers.splits import holds_negatives, warn_of_negatives

INDEX = "raykg-dataset.json"
FORMAT, VERSIONS = "raykg-dataset", (1, 2)
ROWS_IN_A_GROUP = 1 << 20
FEATURE_BYTES_IN_A_GROUP = 32 << 20

_IDS_IN_A_DICTIONARY = 1 << 18  # which fill Parquet's limit of 1 MiB
_PLAIN_NAME = re.compile("[a-z0-9_]{1,64}")  # which is safe as a file's name, even where case does not count
_OUR_FILE = re.compile(rf"[a-z0-9_.-]+\.parquet|{re.escape(INDEX)}(\.new)?")


def save(graph: ChunkedGraph, location: str | os.PathLike[str]) -> None:
    """Writes a dataset into a folder that is new, or empty but for the leftovers of an unfinished save.

    The index comes first and says that the folder is unfinished, so that no part of it is ever read as a whole graph.
    """
    folder = Folder.at(location)
    is_new = folder.uri is None and not os.path.exists(folder.path)
    try:
        with sole_writer(folder, partial(_check_destination, folder)) as draft:
            _remove_leftovers(folder)
            try:
                _write(graph, draft)
            except BaseException:
                with contextlib.suppress(OSError):
                    if draft.is_held:  # or else the files are another writer's
                        _remove_leftovers(folder)
                raise
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(folder.path)
        raise


def _write(graph: ChunkedGraph, draft: Draft) -> None:
    names: list[str] = []
    # The oldest version that can hold the graph, so that earlier releases open what they can.
    version = 2 if graph.vocabulary.has_time or graph.vocabulary.features or graph.false_triples else 1

    def write_index(**content: Any) -> None:
        with draft.files.writing(INDEX) as file:
            file.write(json.dumps({"format": FORMAT, "version": version, **content}, indent=1).encode())

    def write_table(stem: str, columns: Mapping[str, Any], group_size: int | None = None) -> str:
        names.append(f"{stem}.parquet")
        # Parquet fills a dictionary before it gives up on it, so columns with too many values go without from the top.
        has_many = stem.endswith("-labels") or ORIGINAL_IDS in columns
        plain = EDGE_ROLES if graph.counts[0] > _IDS_IN_A_DICTIONARY and "head" in columns else ()
        with draft.files.writing(names[-1]) as file:
            pq.write_table(
                pa.table(to_batch(columns)),
                file,
                group_size or ROWS_IN_A_GROUP,
                use_dictionary=[name for name in columns if name not in plain] if plain else not has_many,
                write_statistics=False,
                write_page_checksum=True,
            )
        return names[-1]

    write_index(finished=False)
    draft.publish(INDEX)
    write_index(finished=True, **_write_tables(graph, write_table))
    draft.publish(*names, INDEX)


def _write_tables(graph: ChunkedGraph, write: Callable[..., str]) -> dict[str, Any]:
    """Returns the rest of the index. `write` takes a file's stem and its columns, and returns its name."""
    spaces, types, ids, splits = graph.vocabulary.spaces, graph.vocabulary.load_types(), {}, {}
    false_files = {}
    stems = {extra_column(name): f"extra_{place}" for place, name in enumerate(graph.extra)}
    for kind, space in spaces.items():
        labels = space.parts and write(f"{stems.get(kind, kind)}-labels", {"label": in_one_piece(space.load())})
        ids[kind] = {"count": space.size, "labels": labels or None}
    for place, split in enumerate(graph.splits):
        rows = graph.load(split)
        stem = split if _PLAIN_NAME.fullmatch(split) else f"split-{place}"
        columns = {**dict(zip(ROLES, rows["triples"].T)), **{name: rows[extra_column(name)] for name in graph.extra}}
        splits[split] = {"triples": write(stem, columns)}
        for column in (ORIGINAL_IDS, *CANDIDATE_COLUMNS):
            if column in rows:
                splits[split][column] = write(f"{stem}.{column}", {column: rows[column]})
        if split in graph.false_triples:
            false_files[split] = write(f"{stem}.false_triples", dict(zip(ROLES, graph.false_triples[split]().T)))
    index: dict[str, Any] = {
        "ids": ids,
        "extra": list(graph.extra),
        "splits": splits,
        "type_offsets": types and types.offsets,
        **({"false_triples": false_files} if false_files else {}),
    }
    if types is not None and types.scattered is not None:
        index.update(type_names=types.names, entity_types=write("entity-types", {"type": types.scattered}))
    if graph.vocabulary.has_time:
        index["time"] = {"unit": graph.vocabulary.time_unit}
    for place, (name, feature) in enumerate(graph.vocabulary.features.items()):
        values = {"values": feature.load().reshape(feature.shape[0], -1)}
        file = write(f"feature_{place}.values", values, FEATURE_BYTES_IN_A_GROUP // values["values"][0].nbytes + 1)
        index.setdefault("features", {})[name] = {"file": file, "dtype": feature.dtype.name, "shape": feature.shape}
    return index


def _check_destination(folder: Folder) -> None:
    """Raises a FileExistsError if the folder holds anything but the files of a save that has not finished."""
    names = folder.visible_names()
    is_unfinished = INDEX in names and _read_index(folder).get("finished") is False
    if not (is_unfinished or set(names) <= {f"{INDEX}.new"}) or not all(map(_OUR_FILE.fullmatch, names)):
        raise FileExistsError(f"{str(folder)!r} is not empty: it has {min(names)!r}. Choose a new or empty folder")


def _remove_leftovers(folder: Folder) -> None:
    _check_destination(folder)
    for name in sorted(folder.visible_names(), key=INDEX.__eq__):
        folder.remove_file(name)


def _read_index(folder: Folder) -> dict[str, Any]:
    with folder.reading(INDEX) as file, _blaming(str(folder / INDEX)):
        index: dict[str, Any] = json.loads(file.read())
        version = index["version"]
    if version not in VERSIONS:
        raise ValueError(
            f"{str(folder)!r} has format version {version!r}, and this raykg reads up to {VERSIONS[-1]}; upgrade raykg"
        )
    return index


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, OSError) as error:
        raise ValueError(f"{name!r} is damaged or missing ({error}). Copy or save the dataset again") from error


@dataclass(frozen=True, eq=False)
class SavedDataset:
    """A folder that `save` wrote. It pickles small, and each method reads only the files that it needs."""

    name: str
    filesystem: fs.FileSystem
    path: str
    index: Mapping[str, Any]

    @classmethod
    def at(cls, source: Any) -> SavedDataset | None:
        """Opens `source` if it is the path of a saved dataset."""
        if not is_path(source):
            return None
        name, (filesystem, path) = redacted(os.fsdecode(source)), resolve(os.fsdecode(source))
        if not filesystem.get_file_info(f"{path}/{INDEX}").is_file:
            return None
        index = _read_index(Folder.at(source))
        if not index.get("finished"):
            raise ValueError(f"{name!r} is a dataset whose saving has not finished. Wait for that, or save it again")
        if not index.keys() >= {"ids", "extra", "splits", "type_offsets"}:
            raise ValueError(f"{f'{name}/{INDEX}'!r} lacks some of its keys. Copy or save the dataset again")
        warn_of_negatives(name, index["splits"])
        index["splits"] = {split: files for split, files in index["splits"].items() if not holds_negatives(split)}
        return cls(name, filesystem, path, index)

    @property
    def vocabulary(self) -> Vocabulary:
        """Its ids, labels, types and features."""
        spaces = {
            kind: IdSpace(ids["count"], [partial(self._labels, ids["labels"], ids["count"])] if ids["labels"] else [])
            for kind, ids in self.index["ids"].items()
        }
        with _blaming(f"{self.name}/{INDEX}"):
            unit = self.index["time"]["unit"] if "time" in self.index else None
            listed = [
                (name, each["file"], each["dtype"], each["shape"])
                for name, each in self.index.get("features", {}).items()
            ]
        features = {name: self._feature(*described) for name, *described in listed}
        return Vocabulary(spaces, self._types, None, "time" in self.index, unit, features)

    def graph(self) -> ChunkedGraph:
        """Returns it with a chunk for each row group, which is read only when it is loaded."""
        splits, shared, extra = {}, {}, self.index["extra"]
        for split, files in self.index["splits"].items():
            sizes = {column: self._group_sizes(name) for column, name in files.items()}
            shared[split] = {side: self._array(split, side) for side in CANDIDATE_COLUMNS if sizes.get(side) == [1]}
            further = [column for column in files if column != "triples" and column not in shared[split]]
            by_group = len(sizes["triples"]) > 1 and all(sizes[column] == sizes["triples"] for column in further)
            groups = list(enumerate(sizes["triples"])) if by_group else [(None, sum(sizes["triples"]))]
            row_bytes = 12 + 8 * (len(extra) + len(further))
            loaders = ((partial(self._rows, split, further, at), n) for at, n in groups)
            splits[split] = [Chunk(load, n, n * row_bytes, load_into=load) for load, n in loaders]
        has_candidates = any(files.keys() & CANDIDATE_COLUMNS for files in self.index["splits"].values())
        false = {
            split: partial(self._false_triples, name) for split, name in self.index.get("false_triples", {}).items()
        }
        return ChunkedGraph(self.vocabulary, extra, splits, shared, has_candidates, false_triples=false)

    def _group_sizes(self, name: str) -> list[int]:
        with self._opened(name) as file:
            return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]

    def _rows(self, split: str, further: list[str], group: int | None, out: NDArray[np.int32] | None = None) -> Columns:
        """Loads the "triples", the extra columns and the `further` ones of a split, or of one of its row groups."""
        counts = {kind: ids["count"] for kind, ids in self.index["ids"].items()}
        with self._opened(self.index["splits"][split]["triples"]) as file:
            table = file.read() if group is None else file.read_row_group(group)
            rows = {extra_column(name): table[name].to_numpy() for name in self.index["extra"]}
            for column in rows.keys() & counts.keys():
                checks.in_range(column, rows[column][rows[column] != MISSING], counts[column])
            rows = {"triples": self._checked_triples(table, out), **rows}
        return {**rows, **{column: self._array(split, column, group) for column in further}}

    def _checked_triples(self, table: pa.Table, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        limits = [self.index["ids"][kind]["count"] for kind in (ENTITIES, RELATIONS, ENTITIES)]
        columns = [table[role].to_numpy() for role in ROLES]
        for at, (ids, end) in enumerate(zip(columns, limits)):  # This is faster before they are interleaved.
            checks.in_range(f"column {at} of the triples", ids, end)
        triples = np.empty((len(table), 3), np.int32) if out is None else out
        for run in cached_runs(len(table)):
            np.stack([ids[run] for ids in columns], axis=1, out=triples[run], casting="unsafe")
        return checks.owned(triples) if out is None else out

    def _false_triples(self, name: str) -> NDArray[np.int32]:
        with self._opened(name) as file:
            return self._checked_triples(file.read())

    def _feature(self, name: str, dtype: str, shape: list[int]) -> Feature:
        """Returns a feature with a run for each row group."""
        ends, n_entity = np.cumsum([0, *self._group_sizes(name)]).tolist(), self.index["ids"][ENTITIES]["count"]
        with _blaming(f"{self.name}/{name}"):
            checks.integer("the number of rows", ends[-1], n_entity, n_entity)
            runs = [
                (partial(np.arange, start, stop), partial(self._feature_rows, name, shape[1:], group))
                for group, (start, stop) in enumerate(zip(ends, ends[1:]))
            ]
            return Feature(np.dtype(dtype), (n_entity, *shape[1:]), runs)

    def _feature_rows(self, name: str, row_shape: list[int], group: int) -> NDArray[Any]:
        with self._opened(name) as file:
            rows = to_numpy(file.read_row_group(group)["values"].combine_chunks())
            return rows.reshape(len(rows), *row_shape)

    def _array(self, split: str, column: str, group: int | None = None) -> NDArray[Any]:
        """Loads a split's "neg_heads", "neg_tails" or `ORIGINAL_IDS`."""
        with self._opened(self.index["splits"][split][column]) as file:
            values = to_numpy((file.read() if group is None else file.read_row_group(group))[column].combine_chunks())
            if column in CANDIDATE_COLUMNS:
                checks.in_range(column, values, self.index["ids"][ENTITIES]["count"], padded=True)
            return values

    def _labels(self, name: str, count: int) -> pa.Array:
        with self._opened(name) as file:
            checks.integer("the number of labels", file.metadata.num_rows, count, count)
            # Parquet has fewer units of time than Arrow, so the type is taken from the schema as it was written.
            written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(file.metadata.metadata[b"ARROW:schema"])))
            return in_one_piece(file.read()["label"].cast(written.field("label").type))

    def _types(self) -> EntityTypes | None:
        n_entity = self.index["ids"][ENTITIES]["count"]
        if "entity_types" not in self.index:
            return checked_types(n_entity, self.index["type_offsets"], None, None)
        with self._opened(self.index["entity_types"]) as file:
            return checked_types(n_entity, None, file.read()["type"].to_numpy(), self.index["type_names"])

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[pq.ParquetFile]:
        with _blaming(f"{self.name}/{name}"):
            if not _OUR_FILE.fullmatch(name):
                raise ValueError("that is no plain file name")
            with self.filesystem.open_input_file(f"{self.path}/{name}") as file:
                yield pq.ParquetFile(file, page_checksum_verification=True)


def open_earlier(source: Any) -> tuple[Vocabulary, EarlierRows]:
    """Opens what the argument `vocabulary` stands for: a dataset, a store, or a saved dataset's folder."""
    graph = SavedDataset.at(source) if is_path(source) else source
    if graph is None:
        raise FileNotFoundError(
            f"vocabulary {redacted(os.fsdecode(source))!r} is no saved dataset. Give a folder that KGDataset.save "
            "wrote, or a store, opened with raykg.open_store"
        )
    vocabulary = getattr(graph, "vocabulary", None)
    if not isinstance(vocabulary, Vocabulary):
        raise TypeError(f"vocabulary must be a KGDataset, a Store or a saved folder, not {type(source).__name__}")
    if isinstance(graph, SavedDataset):
        saved = graph.graph()
        return vocabulary, EarlierRows(saved.sizes, saved.extra, lambda split: (c.load() for c in saved.splits[split]))
    return vocabulary, EarlierRows(graph.splits, list(graph.extra_dtypes), partial(_rows_of, graph))


def _rows_of(graph: WholeGraph, split: str) -> Iterator[Columns]:
    for triples, columns in graph.iter_triples(split, list(graph.extra_dtypes)):
        yield {"triples": triples, **{extra_column(name): values for name, values in columns.items()}}
