"""Reading the numeric columns of an Arrow table or of Parquet files. Only the driver imports this."""

from __future__ import annotations

import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import types

from raykg import checks
from raykg.readers.files import locate
from raykg.readers.splits import SPLIT_HINTS, splits_named_in
from raykg.readers.tables import as_mark

_DIGITS_OF_FLOAT64 = 15
_HUGGING_FACE_PART = re.compile(r"([^/]*)-\d{5}-of-\d{5}")
_PARTITION = re.compile(r"[^/]*=[^/]*/")
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def numeric_table(source: Any, columns: Iterable[str] | None) -> pa.Table:
    """Those of the `columns`, or of all, that hold numbers or lists of them. The arguments are `TableSamples`'s."""
    dataset = _as_dataset(source)
    _refuse_several_splits(dataset)
    files = _files_that_differ(dataset)
    names = list(dict.fromkeys(name for schema in [*files.values(), dataset.schema] for name in schema.names))
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, not {columns!r}")
    wanted = names if columns is None else [checks.choice("each of columns", name, names) for name in columns]
    kinds = {name: kind for name in wanted if (kind := _numeric_type(name, dataset.schema, files)) is not None}
    if not kinds:
        raise ValueError(f"the table has no column of numbers, or of lists of numbers, among {wanted}")
    if left_out := [name for name in wanted if name not in kinds]:
        if columns is not None:
            raise ValueError(f"the columns {left_out} hold no numbers; encode them as numbers, or leave them out")
        advice = f"to choose the others without this warning, pass columns={list(kinds)}"
        warnings.warn(f"the columns {left_out} hold no numbers, so batches leave them out; {advice}", stacklevel=3)
    if files:
        fragments = [each for each in dataset.get_fragments() if each.path in files]
        dataset = ds.FileSystemDataset(fragments, pa.schema(kinds), dataset.format, dataset.filesystem)
    try:
        table = dataset.to_table(columns={name: ds.field(name) for name in kinds})
    except pa.ArrowInvalid as error:
        if not files:
            raise
        raise ValueError(
            f"the files' types differ, and no one type holds all values: {error}; write them alike"
        ) from None
    return pa.table({name: _decoded(table[name]) for name in kinds})


def _as_dataset(source: Any) -> ds.Dataset:
    if isinstance(source, (str, os.PathLike)):
        locate(os.fspath(source))[0].children()  # which refuses a table whose folder also holds deleted rows
        source = ds.dataset(os.fspath(source), format="parquet", partitioning="hive")
    elif isinstance(source, (list, tuple)) and all(isinstance(path, (str, os.PathLike)) for path in source):
        source = ds.dataset(list(map(os.fspath, source)), format="parquet", partitioning="hive")
    if not isinstance(source, (pa.Table, pa.RecordBatch, ds.Dataset)):
        raise TypeError(f"table must be an Arrow table or dataset, or Parquet paths, not {type(source).__name__}")
    names = source.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}; rename one")
    return source if isinstance(source, ds.Dataset) else ds.dataset(source)


def _refuse_several_splits(dataset: ds.Dataset) -> None:
    """The names of files and folders may tell splits apart, or else a column of text, which may be a partition's."""
    paths = getattr(dataset, "files", [])
    root = posixpath.commonpath(paths) if paths else ""
    examples = {}
    for path in paths:
        name = _PARTITION.sub("", path[len(root) :])
        examples[(splits_named_in(name), *_HUGGING_FACE_PART.findall(name))] = path
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise ValueError(
            f"{first!r} and {second!r} are named as different splits, which batches would mix. Pass one split's file, "
            "its folder or a list of its files; to mix them on purpose, pass pyarrow.parquet.read_table(folder)"
        )
    for column in dataset.schema:
        if _undone(column.type) not in _TEXT:
            continue
        scanner = dataset.scanner(columns={column.name: ds.field(column.name)})
        is_named = column.name.lower() == "split"
        if is_named or _words(scanner.head(1)[0]) & SPLIT_HINTS.keys():
            words = _words(dataset.to_table(columns={column.name: ds.field(column.name)})[0])
            found = {SPLIT_HINTS.get(word, word) for word in words if is_named or word in SPLIT_HINTS}
            if len(found) > 1 and len(words) <= len(SPLIT_HINTS):
                raise ValueError(
                    f"the column {column.name!r} names the splits {sorted(found)}, which batches would mix. Pass one "
                    f"split's rows, as filter(pyarrow.dataset.field({column.name!r}) == 'train') gives them from an "
                    "Arrow table or dataset; to mix them on purpose, drop the column"
                )


def _words(texts: pa.ChunkedArray) -> set[str]:
    return {text.lower() for text in as_mark(texts).unique().to_pylist() if text}


def _files_that_differ(dataset: ds.Dataset) -> dict[str, pa.Schema]:
    """The schema of each file with rows, if Arrow gave the dataset its first file's and another's differs from that."""
    paths = getattr(dataset, "files", [])
    schemas = {path: dataset.format.inspect(path, dataset.filesystem) for path in paths}
    if all(schema == schemas[paths[0]] for schema in schemas.values()):
        return {}
    if not set(schemas[paths[0]]) <= set(dataset.schema):  # The user has chosen a schema.
        return {}
    return {
        path: schemas[path] for path in paths if dataset.format.make_fragment(path, dataset.filesystem).count_rows()
    }


def _numeric_type(name: str, schema: pa.Schema, files: Mapping[str, pa.Schema]) -> pa.DataType | None:
    """The type that holds a column's values in all `files`, or None if they are not numbers."""
    kinds = {path: _undone(each.field(name).type) for path, each in files.items() if name in each.names}
    if not kinds:  # The files are alike, or the column is a partition's.
        return schema.field(name).type if _is_numeric(name, schema.field(name).type) else None
    path = next((path for path, kind in kinds.items() if _is_numeric(name, kind)), None)
    if path is None:
        return None
    common, advice = kinds[path], "write the files alike, or leave it out of columns"
    for other in files:
        if other not in kinds:
            raise ValueError(f"the column {name!r} is in {path!r}, but not in {other!r}; {advice}")
        try:
            both = [pa.schema({name: kind}) for kind in (common, kinds[other])]
            common = pa.unify_schemas(both, promote_options="permissive").field(name).type
        except pa.ArrowException:
            common = pa.null()
        if not _is_numeric(name, common) or getattr(common, "list_size", 0) != getattr(kinds[path], "list_size", 0):
            raise ValueError(
                f"the column {name!r} is {kinds[path]} in {path!r}, but {kinds[other]} in {other!r}; {advice}"
            )
    return common


def _undone(kind: pa.DataType) -> pa.DataType:
    """The type of the values behind a dictionary, or of the lists behind an extension such as a tensor's."""
    if types.is_dictionary(kind):
        return kind.value_type
    return kind.storage_type if hasattr(getattr(kind, "storage_type", None), "value_field") else kind


def _is_numeric(name: str, kind: pa.DataType) -> bool:
    item, depth = _undone(kind), max(len(getattr(kind, "shape", ())) - 1, 0)
    while hasattr(item, "value_field"):
        item, depth = item.value_type, depth + 1
    if types.is_decimal(item) and (depth or item.precision > _DIGITS_OF_FLOAT64):
        raise ValueError(
            f"field {name!r} holds {kind}, which no tensor holds exactly; cast it, or leave it out of columns"
        )
    is_number = any(test(item) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal))
    if is_number and depth > 1:
        raise ValueError(f"field {name!r} holds lists of lists, {kind}, which cannot be padded; flatten or drop it")
    return is_number


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = column.cast(_undone(column.type))
    # By way of text, since Arrow's direct cast does not always give the nearest float.
    return column.cast(pa.string()).cast(pa.float64()) if types.is_decimal(column.type) else column
