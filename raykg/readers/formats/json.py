"""JSON Lines, with an object on each line, and JSON arrays of objects or of triples, which can only be parsed whole."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raykg.readers.files import Entry
from raykg.readers.interface import ROLES, EmptyPiece, Piece, blame_rows, blaming, shorten
from raykg.readers.marks import with_unread_marks
from raykg.readers.memory import columns_of_rows, table_pieces
from raykg.readers.options import FileOptions
from raykg.readers.selection import NEGATED, SPLIT, select
from raykg.readers.tables import selected_table
from raykg.readers.text.blocks import LinePiece, TextSpan

_MEMBER = rb' *"[^"\\\0-\x1f]*" *: *"[^"\\\0-\x1f]*" *'
_PLAIN_OBJECT = re.compile(rb"\{%s(?:,%s)*\}" % (_MEMBER, _MEMBER))
_EXTRA_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def open_json_lines(file: Entry, options: FileOptions) -> list[Piece]:
    """The pieces of a file. Its top lines give the keys, and the type that each key's values are expected to have."""
    whole = TextSpan(file, options.encoding)
    top = whole.top_lines()
    if not any(map(str.strip, top)):
        return [EmptyPiece(file.path)]
    examples: dict[str, Any] = {}
    values: dict[str, list[Any]] = {}
    for line in top:
        with contextlib.suppress(ValueError):  # The piece reports it, or skips it.
            for key, value in _object(line).items():
                values.setdefault(key, []).append(value)
                if examples.get(key) is None or type(value) is float:
                    examples[key] = value
    number, first = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    if not examples:
        expected = "expected an array of triples, or one whole object on each line"
        raise file.error(f"{expected}, but this is {shorten(first)}", number)
    with blaming(file.path, number):
        selection = select(list(examples), options, file.partition)
    selection = with_unread_marks(selection, list(values.values()).__getitem__)
    # KGX has this key only on the edges that it negates.
    if options.roles == ROLES and NEGATED not in selection and "negated" not in examples:
        positions = {**selection.positions, NEGATED: len(examples)}
        selection, examples["negated"] = replace(selection, names=(*examples, "negated"), positions=positions), True

    keys = {column: selection.names[at] for column, at in selection.positions.items()}
    types = {key: _EXTRA_TYPES.get(type(examples[key]), pa.string()) for key in keys.values()}
    for role in selection.labels:
        types[keys[role]] = pa.int64() if type(examples[keys[role]]) is int else pa.large_string()
    if "type" in keys and type(examples[keys["type"]]) is list:
        types[keys["type"]] = pa.list_(pa.string())
    if options.roles == ROLES and SPLIT not in selection and "split" not in examples:
        types["split"] = pa.string()  # To notice one further down.
    schema = pa.schema(types)
    return [JsonLines(file.path, span.n_bytes, options, selection, span, keys, schema) for span in whole.split()]


@dataclass(frozen=True, eq=False)
class JsonLines(LinePiece):
    """Each column's values at its key. A block with values not of the types in `schema` is read a line at a time."""

    keys: Mapping[str, str]
    schema: pa.Schema

    @property
    def _lacks_split(self) -> bool:
        return "split" in self.schema.names and "split" not in self.selection.names

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        """In a long file, a kernel cuts up the lines that are like the block's first. pyarrow gets the others."""
        gaps, keys = _shape_of(data[: data.find(b"\n")].rstrip(b"\r")) if self.span.is_long else ([], [])
        types = [field.type for field in self.schema if field.name in keys]
        if not keys or not {*types} <= {pa.string(), pa.large_string()} or (self._lacks_split and "split" in keys):
            return self._parse_any(data), 0
        from raykg.kernels.fields import cut_lines

        cut = cut_lines(data, gaps, b'"\\', ord(" "), False)
        if cut.fits.mean() < 0.75:
            return self._parse_any(data), 0
        found, nulls = dict(zip(keys, cut.columns)), pa.nulls(len(cut.columns[0]))
        columns = [
            found.get(key, nulls).cast(
                pa.large_string() if name in self.selection.labels else self.schema.field(key).type
            )
            for name, key in self.keys.items()
        ]
        table = selected_table(self.selection, columns)
        lines = {number: line for number, line in cut.other_lines(data).items() if line.strip()}
        others = self._parse_any(b"\n".join(lines.values())) if lines else table[:0]
        return cut.in_order(table, others, list(lines)) if len(others) == len(lines) else self._parse_any(data), 0

    def _parse_any(self, data: bytes) -> pa.Table:
        if not data.lstrip().startswith(b"{"):
            raise ValueError("pyarrow can crash on a first value that is no object")
        try:
            table = _read(data, self.schema)
        except pa.ArrowInvalid:  # Some labels may be text and others integers, which pyarrow takes only in quotes.
            schema = self.schema
            for key in (self.keys[role] for role in self.selection.labels if role != "type"):
                name = re.escape(json.dumps(key, ensure_ascii=False).encode())
                data = re.sub(rb"(%s(?<=[{, ]%s) ?: ?)(0|-?[1-9]\d*)(?= ?[,}])" % (name, name), rb'\1"\2"', data)
                schema = schema.set(schema.get_field_index(key), pa.field(key, pa.large_string()))
            table = _read(data, schema)
        table.validate(full=True)  # An escape can spell half of a surrogate pair, which is no UTF-8.
        floats = (column for column in table.columns if column.type == pa.float64())
        if any(pc.any(pc.greater_equal(pc.abs(column), 2.0**53)).as_py() for column in floats):
            raise ValueError("a long integer may have been rounded")
        if self._lacks_split and table["split"].null_count < len(table):
            raise ValueError("some row has a split")
        return selected_table(self.selection, [table[key] for key in self.keys.values()])

    def _parse_line(self, line: bytes) -> tuple[list[list[Any]], int]:
        record, roles = _object(line.decode()), self.selection.labels
        if self._lacks_split and record.get("split") is not None:
            raise ValueError("this row names its split, but the first rows do not. Give every row a 'split'")
        return [[_label(record, name, key) if name in roles else record.get(key) for name, key in self.keys.items()]], 0


def _shape_of(line: bytes) -> tuple[list[bytes], list[str]]:
    """The text around the values of an object that has only strings and no escapes, and its keys. Else nothing."""
    parts = line.split(b'"')
    keys = [key.decode() for key in parts[1::4]]
    if not _PLAIN_OBJECT.fullmatch(line) or len(set(keys)) < len(keys):
        return [], []
    gaps = [b'"'.join([b"", *parts[at : at + 3], b""]) for at in range(0, len(parts), 4)]
    return [gaps[0][1:], *gaps[1:-1], gaps[-1][:-1]], keys


def _read(data: bytes, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )


def _label(record: dict[str, Any], role: str, key: str) -> str | None:
    if key not in record:
        raise ValueError(f"there is no {key!r}")
    if role == "type" and type(record[key]) is list:
        return "|".join(map(str, record[key]))
    if type(record[key]) not in (str, int, type(None)):
        raise ValueError(f"{key!r} is neither text nor an integer")
    return None if record[key] is None else str(record[key])


def _object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}, column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("this is no JSON object")
    return record


_BLANK = re.compile("[\ufeff \t\r\n]*")
_TOP_BYTES = 1 << 12


def open_json(file: Entry, options: FileOptions) -> list[Piece]:
    """The pieces of a file with an array, or with an object on each line. Suffixes do not tell these apart."""
    with file.open() as stream:
        top = stream.read(_TOP_BYTES).decode(options.encoding, "ignore")
    if not top.lstrip("\ufeff \t\r\n").startswith("["):
        return open_json_lines(file, options)
    rows = _rows(file, options.encoding)
    if not rows:
        return [EmptyPiece(file.path)]
    kind = dict if isinstance(rows[0], dict) else list
    for number, row in enumerate(rows):
        if not isinstance(row, kind):
            raise blame_rows(file.path)(f"expected all objects or all arrays, found {shorten(row)}", number)
    names, columns = columns_of_rows(file.path, rows, options)
    return table_pieces(file.path, list(map(_of_one_type, columns)), names, options, file.partition)


def _rows(file: Entry, encoding: str) -> list[Any]:
    """The items of the file's one array, or if it has an array for each triple, those arrays."""
    try:
        with file.open() as stream:
            text = stream.read().decode(encoding)
    except UnicodeError:
        raise file.error(f"this is not {encoding} text. Pass the file's own encoding=") from None
    arrays, end, decoder = [], 0, json.JSONDecoder()
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        try:
            array, end = decoder.raw_decode(text, blank.end())
        except json.JSONDecodeError as error:
            raise file.error(f"this is not JSON ({error.msg}, column {error.colno})", error.lineno) from None
        arrays.append(array)
    return arrays[0] if len(arrays) == 1 and all(isinstance(row, (dict, list)) for row in arrays[0][:1]) else arrays


def _of_one_type(column: list[Any]) -> list[Any]:
    """Integers among text become their digits, as in JSON Lines."""
    is_mixed = {int, str} <= set(map(type, column))
    return [str(value) if type(value) is int else value for value in column] if is_mixed else column
