"""Reads the sources of entity features: tables with a row for each label, and arrays in order of id."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raykg import checks
from raykg.readers.files import Entry, all_files, is_path
from raykg.readers.formats.columnar import arrow_batches
from raykg.readers.formats.npy import read_header
from raykg.readers.formats.registry import file_format_of
from raykg.readers.interface import blaming, content_error, shorten
from raykg.readers.memory import is_a
from raykg.readers.tables import as_text, first_bad_row
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.dialect import Dialect, ParsedRows, Row, choose_delimiter

RUN_BYTES = 32 << 20

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)$"
_NO_VALUE = ("", "na", "n/a", "nan", "null", "none")
_LIST_IN_TEXT = re.compile(r"[\[ ]|\..*,.*\.")  # "0,5" is more likely a number with a decimal comma


class FeatureRows(NamedTuple):
    """A run of a feature's rows."""

    labels: pa.Array | None
    """large_string [row], or None if the source is in order of id."""
    values: NDArray[Any]
    """[row, ...]"""
    is_missing: NDArray[np.bool_] | None = None
    """True where a table has no value, and `values` has 0. None if that is nowhere."""


class FeaturePiece(NamedTuple):
    """A file, or data in memory, that any process can read by itself."""

    name: str
    read: Callable[[], Iterable[FeatureRows]]


def open_feature(name: str, source: Any, encoding: str = "utf-8") -> list[FeaturePiece]:
    """Returns the pieces of a `source`, which messages call `name` unless it is a path."""
    if is_path(source):
        files = all_files(source)
        if len(files) > 1 and any(file.plain_name.endswith(".npy") for file in files):
            raise ValueError(
                f"{name} names several files, among them an array. Arrays have no labels, so give just one"
            )
        return [FeaturePiece(file.path, partial(_reader_of(file, encoding), file)) for file in files]
    labels, values, is_missing = _in_memory(name, source)
    runs = (slice(start, start + _rows_in_a_run(values)) for start in range(0, len(values), _rows_in_a_run(values)))
    return [
        FeaturePiece(name, partial(list, [FeatureRows(_part(labels, run), values[run], _part(is_missing, run))]))
        for run in runs
    ]


def _rows_in_a_run(values: NDArray[Any]) -> int:
    return max(RUN_BYTES // max(values[:1].nbytes, 1), 1)


def _part(array: Any, run: slice) -> Any:
    if isinstance(array, pa.Array):  # A slice would pickle with all the bytes of its array.
        return array.take(np.arange(*run.indices(len(array))))
    return None if array is None else array[run]


def _in_memory(name: str, source: Any) -> FeatureRows:
    if is_a(source, "pandas", "DataFrame"):
        has_default_index = source.index.name is None and source.index.equals(source.reset_index(drop=True).index)
        with blaming(name):
            table = pa.Table.from_pandas(source, preserve_index=not has_default_index, nthreads=1)
            # Arrow makes float64 of Python's numbers, which have no dtype of their own.
            return _of_table(
                table, is_text=any(isinstance(value, list) for row in source.iloc[:1].values for value in row)
            )
    if is_a(source, "polars", "DataFrame"):
        source = source.to_arrow()
    elif is_a(source, "ray.data", "Dataset"):
        source = pa.concat_tables(source.iter_batches(batch_format="pyarrow", batch_size=None))
    if isinstance(source, (pa.Table, pa.RecordBatch, pa.RecordBatchReader)):
        with blaming(name):
            return _of_table(pa.table(source))
    if isinstance(source, Mapping) or is_a(source, "pandas", "Series"):
        if isinstance(source, Mapping):  # None, and in a Series NaN, is no row.
            keys = [key for key, row in source.items() if row is not None]
            rows = [source[key] for key in keys]
        else:
            keys, rows = source.dropna().index, source.dropna().values
        with blaming(name):
            labels = _checked_labels(list(keys))
        return FeatureRows(labels, _as_array(name, list(rows) if getattr(rows, "dtype", None) == "O" else rows))
    if isinstance(source, (np.ndarray, list, tuple)) or is_a(source, "torch", "Tensor"):
        return FeatureRows(None, _as_array(name, source))
    raise TypeError(
        f"{name} must be a path, a table, a dict from labels to vectors, or an array, not {type(source).__name__}"
    )


def _as_array(name: str, rows: Any) -> NDArray[Any]:
    """Python's numbers become float32. Arrays and tensors, and lists of them, keep their dtype."""
    has_dtype = hasattr(rows, "dtype") or (len(rows) and hasattr(rows[0], "dtype"))
    if is_a(rows, "torch", "Tensor"):
        rows = rows.numpy(force=True)
    elif isinstance(rows, (list, tuple)) and rows and is_a(rows[0], "torch", "Tensor"):
        rows = [row.numpy(force=True) for row in rows]
    array = checks.rectangular(name, rows)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold only real numbers, not {array.dtype}. Labels belong in a table or a dict")
    if not array.ndim or 0 in array.shape[1:]:
        raise ValueError(f"{name} must have a row of one or more numbers for each entity, not {list(array.shape)}")
    return array.astype(array.dtype.newbyteorder("=") if has_dtype else np.float32, copy=False)


def _checked_labels(values: Any) -> pa.Array:
    labels = pa.chunked_array(as_text("the labels, in the first column or the index,", values, integers=True))
    if bad := first_bad_row(pa.table({"label": labels})):
        raise ValueError(f"in one of its rows, {bad[1]}")
    return labels.combine_chunks()


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(getattr(kind, "storage_type", kind), (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _of_table(table: pa.Table, first_row: int = 0, is_text: bool = False) -> FeatureRows:
    """`first_row` is the table's place in its file. With `is_text`, numbers become float32."""
    labels, table = _labels_and_rest(table, first_row)
    if labels is not None and table.num_columns == 1 and _is_list(table.schema[0].type):
        has_row = table[0].is_valid()  # A label with null for its vector has no row.
        labels, table = labels.filter(has_row.combine_chunks()), table.filter(has_row)
    columns = [column.combine_chunks() for column in table.columns]
    row_shape: list[int] = []
    while len(columns) == 1 and _is_list(columns[0].type):
        lists = getattr(columns[0], "storage", columns[0])
        lengths = pc.list_value_length(lists).fill_null(0).unique().to_pylist()
        if len(lengths) > 1 or lengths == [0]:
            raise ValueError(f"its lists must be equally long and not empty, but their lengths are {shorten(lengths)}")
        columns, row_shape = [lists.flatten()], [*row_shape, *(lengths or [1])]
    for name, column in zip(table.column_names, columns):
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or column.type in _OTHER_TYPES):
            raise ValueError(
                f"beside its labels it must have numbers, or one list of numbers, but the column {name!r} has "
                f"{column.type}. Leave that column out"
            )
    if not columns:
        raise ValueError("it has labels, but no column of numbers")

    def joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
        return arrays[0].reshape(len(table), *row_shape) if row_shape else np.stack(arrays).T

    values = joined([_with_zeros(column) for column in columns])
    has_nulls = any(column.null_count for column in columns)
    is_missing = joined([np.asarray(column.is_null()) for column in columns]) if has_nulls else None
    return FeatureRows(labels, values.astype(np.float32) if is_text else values, is_missing)


_OTHER_TYPES = (pa.bool_(), pa.null())


def _with_zeros(column: pa.Array) -> NDArray[Any]:
    """Returns the numbers in their own dtype, with 0 for null."""
    present = np.asarray(column.cast(pa.bool_()).drop_null() if column.type == pa.null() else column.drop_null())
    if not column.null_count:
        return present
    values = np.zeros(len(column), present.dtype)
    values[np.asarray(column.is_valid())] = present
    return values


def _labels_and_rest(table: pa.Table, first_row: int) -> tuple[pa.Array | None, pa.Table]:
    """The labels are in the first column, or in an index from pandas. A lone column of lists is in order of id."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in indexes if isinstance(name, str) and name in table.column_names]
    rest = table.drop_columns(stored)
    if not rest.num_columns:
        raise ValueError("it has no column of numbers")
    index, is_named = (table[stored[0]], not stored[0].startswith("__index_level_")) if stored else (None, False)
    for each in indexes:  # A range of integers is only described, and the default one is no index at all.
        if isinstance(each, dict) and (each["name"] is not None or (each["start"], each["step"]) != (0, 1)):
            index = each["start"] + each["step"] * np.arange(first_row, first_row + len(table))
            is_named = each["name"] is not None
    first = getattr(rest.schema[0].type, "value_type", None) if pa.types.is_dictionary(rest.schema[0].type) else None
    first = first or rest.schema[0].type
    if len(stored) > 1:
        raise ValueError(f"its index has the levels {stored}, but an entity has one label. Keep just that level")
    if index is None or first in (pa.string(), pa.large_string(), pa.string_view()):
        if rest.num_columns == 1 and _is_list(first):
            return None, rest
        return _checked_labels(rest[0]), rest.remove_column(0)
    is_numbered = isinstance(index, np.ndarray) or pa.types.is_integer(index.type)
    if is_numbered and not is_named and pa.types.is_integer(first):
        raise ValueError(
            f"both its index and its column {rest.column_names[0]!r} have integers, so either could be the labels. "
            "Name the index, as set_index does, or drop it with reset_index(drop=True)"
        )
    return _checked_labels(index), rest


def _reader_of(file: Entry, encoding: str) -> Callable[[Entry], Iterable[FeatureRows]]:
    readers: dict[str, Callable[[Entry], Iterable[FeatureRows]]] = {
        "tsv": partial(_read_text, encoding, False),
        "csv": partial(_read_text, encoding, True),
        "parquet": _read_parquet,
        "arrow": lambda file: _of_batches(file, arrow_batches(file)),
        "jsonl": _read_json_lines,
        "npy": _read_npy,
    }
    try:
        return readers[file_format_of(file)]
    except (KeyError, ValueError):
        raise file.error("features must be in a .tsv, .txt, .csv, .parquet, .arrow, .jsonl or .npy file") from None


def _of_batches(file: Entry, batches: Iterable[pa.RecordBatch], is_text: bool = False) -> Iterator[FeatureRows]:
    n_before = 0
    for batch in filter(len, batches):
        with blaming(file.path):
            batch.validate(full=True)
            rows = _of_table(pa.table(batch), n_before, is_text)
        yield rows
        n_before += len(batch)


def _read_parquet(file: Entry) -> Iterator[FeatureRows]:
    with file.reading_as("Parquet"), file.open_seekable() as source:
        parquet = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        n_value = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
        n_row = max(parquet.metadata.num_rows * RUN_BYTES // (8 * n_value + 1), 1)
        yield from _of_batches(file, parquet.iter_batches(min(n_row, 1 << 20)))


def _read_json_lines(file: Entry) -> Iterator[FeatureRows]:
    with file.reading_as("JSON Lines"), file.open() as source:
        table = pyarrow.json.read_json(source, pyarrow.json.ReadOptions(block_size=RUN_BYTES))
    return _of_batches(file, table.to_batches(), is_text=True)


def _read_npy(file: Entry) -> Iterator[FeatureRows]:
    with file.open_seekable() as source, blaming(file.path):
        shape, is_fortran, dtype = read_header(source)
        row_bytes = dtype.itemsize * int(np.prod(shape[1:]))
        if dtype.kind not in "biuf" or not shape or not row_bytes:
            raise ValueError(f"expected a row of real numbers for each entity, found {dtype} {list(shape)}")
        if file.size != source.tell() + shape[0] * row_bytes:
            raise ValueError(f"expected {source.tell() + shape[0] * row_bytes} bytes, found {file.size}")
        step = max(shape[0] if is_fortran else RUN_BYTES // row_bytes, 1)  # In Fortran's order, no row is in one piece.
        for start in range(0, shape[0], step):
            n_row = min(step, shape[0] - start)
            flat = np.frombuffer(source.read_buffer(n_row * row_bytes), dtype).astype(
                dtype.newbyteorder("="), copy=False
            )
            yield FeatureRows(None, flat.reshape((n_row, *shape[1:]), order="F" if is_fortran else "C"))


def _read_text(encoding: str, is_csv: bool, file: Entry) -> Iterator[FeatureRows]:
    """A file that is no CSV has tabs between its fields, or if it has none, spaces, as GloVe's vectors have."""
    span = TextSpan(file, encoding)
    top_lines = span.top_lines()
    if is_csv:
        try:
            dialect = Dialect(choose_delimiter(span, ",;\t", 2), quoting=True)
        except ValueError:
            raise file.error(
                "more than one character could separate its fields. Use tabs, and decimal points"
            ) from None
    elif any("\t" in line for line in top_lines):
        dialect = Dialect("\t", quoting=False)
    else:
        dialect = Dialect(" ", quoting=False, in_runs=True)
    top = list(itertools.islice(dialect.top_rows(span), 10))
    body = top[1:] if top and _is_header(top) else top
    if not body:
        return
    # Empty fields at the end of a row are missing values only if a header or another top row fills them.
    width = max(row.n_filled for row in top if row is top[0] or len(row.fields) <= len(body[0].fields))
    if width < 2:
        raise file.error(f"expected a label and its numbers, found one field: {body[0]}", body[0].line)
    has_lists = width == 2 and any(_LIST_IN_TEXT.search(row.fields[-1]) for row in body)
    for block in dialect.blocks(span, width):
        if block.line >= body[0].line and not has_lists:
            with contextlib.suppress(pa.ArrowInvalid):  # Missing values and faults need the closer look below.
                labels, *columns = dialect.columns(block, width, span.is_long)
                values = np.stack([np.asarray(column.cast(pa.float32())) for column in columns], axis=1)
                if np.isfinite(values).all() and not first_bad_row(pa.table({"label": labels})):
                    yield FeatureRows(labels, values)
                    continue
        rows = dialect.rows(block)
        is_data = (rows.n_filled() > 0) & (rows.lines[:-1] >= body[0].line)
        if is_data.any():
            yield _of_text(file, rows, is_data, width, has_lists)


def _is_header(top: list[Row]) -> bool:
    """A header has no numbers, unless it is word2vec's two counts, or pandas' names 0, 1, 2 or its unnamed index."""
    label, *names = top[0].fields
    if not label or (label.isdecimal() and top[1:] and names == [str(len(top[1].fields) - 1)] != ["1"]):
        return True
    if len(names) > 1 and names == list(map(str, range(len(names)))):
        return not all(field.isdecimal() for row in top[1:] for field in row.fields[1:])
    words = [word for name in names for word in re.split(r"[\s,\[\]]+", name) if word.lower() not in _NO_VALUE]
    starts = (re.split(r"[\s,]", name.lstrip("[ "))[0] for name in names)
    return bool(words) and not any(re.match(_NUMBER, start) for start in starts)


def _of_text(file: Entry, rows: ParsedRows, is_data: NDArray[np.bool_], width: int, has_lists: bool) -> FeatureRows:
    widths, lines, starts = np.diff(rows.starts), rows.lines[:-1][is_data], rows.starts[:-1][is_data]
    for number in np.flatnonzero(is_data & ((widths < width) | (rows.n_filled() > width)))[:1]:
        (row,) = rows.rows(int(number), 1)
        raise file.error(f"expected {width} fields, found {len(row.fields)}: {row}", row.line)
    labels, fields = rows.fields.take(starts), rows.fields.take((starts[:, None] + np.arange(1, width)).ravel())
    if bad := first_bad_row(pa.table({"label": labels})):
        raise file.error(bad[1], int(lines[bad[0]]))
    if has_lists:
        lists = pc.split_pattern_regex(pc.utf8_trim(fields, "[] \r\n"), r"\s*,\s*|\s+")
        lengths, fields = np.asarray(pc.list_value_length(lists)), lists.flatten()
        for at in np.flatnonzero(lengths != lengths[0])[:1]:
            raise file.error(f"expected a list of {lengths[0]} numbers, found {lengths[at]}", int(lines[at]))
    is_missing = pc.is_in(pc.ascii_lower(fields), pa.array(_NO_VALUE, fields.type))
    fields = pc.if_else(is_missing, pa.scalar("0", fields.type), fields)
    try:
        values = np.asarray(fields.cast(pa.float32())).reshape(len(labels), -1)
    except pa.ArrowInvalid:
        at = max(pc.index(pc.match_substring_regex(fields, _NUMBER), False).as_py(), 0)
        problem = f"{shorten(fields[at].as_py())} is no number. Beside its labels, a table of features has only numbers"
        raise content_error(file.path, problem, int(lines[at * len(labels) // len(fields)])) from None
    for at in np.flatnonzero(np.isinf(values)).tolist()[:1]:
        raise file.error(f"{fields[at].as_py()} is no finite float32", int(lines[at // values.shape[1]]))
    return FeatureRows(labels, values, np.asarray(is_missing).reshape(values.shape) if is_missing.true_count else None)
