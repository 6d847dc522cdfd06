"""JSON Lines: an object on each line."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.json

from raykg.readers.columns import pick
from raykg.readers.files import Entry
from raykg.readers.interface import EmptyPiece, Piece
from raykg.readers.messages import blaming, shorten
from raykg.readers.options import Options
from raykg.readers.tables import labels_and_extra
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.lines import LinePiece

_EXTRA_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def open_json_lines(file: Entry, options: Options) -> list[Piece]:
    whole = TextSpan(file, options.encoding)
    top = whole.top_lines()
    if not any(map(str.strip, top)):
        return [EmptyPiece(file.path)]
    examples: dict[str, Any] = {}
    for line in top:
        with contextlib.suppress(ValueError):  # The piece reports it, or skips it.
            for key, value in _object(line).items():
                if examples.get(key) is None or type(value) is float:
                    examples[key] = value
    number, first = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    if not examples:
        raise file.error(f"JSON Lines has one whole object on each line, but this is {shorten(first)}", number)
    names = list(examples)
    with blaming(file.path, number):
        keys = [names[position] for position in pick(names, options)]
    n_role = len(options.all_roles)
    types = {key: _EXTRA_TYPES.get(type(examples[key]), pa.string()) for key in keys[n_role:]}
    types.update({key: pa.int64() if type(examples[key]) is int else pa.large_string() for key in keys[:n_role]})
    schema = pa.schema(types)
    return [JsonLines(file.path, span.n_bytes, span, options, tuple(keys), schema) for span in whole.split()]


@dataclass(frozen=True)
class JsonLines(LinePiece):
    """The values at `keys`. A block whose values are not all of the types in `schema` is read a line at a time."""

    keys: tuple[str, ...]
    schema: pa.Schema

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        if not data.lstrip().startswith(b"{"):
            raise ValueError("pyarrow can crash on a first value that is no object")
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=self.schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # An escape can spell half of a surrogate pair, which is no UTF-8.
        return labels_and_extra([table[key] for key in self.keys], self.options), 0

    def _parse_line(self, line: bytes) -> tuple[list[list[Any]], int]:
        record, n_role = _object(line.decode()), len(self.options.all_roles)
        for key in self.keys[:n_role]:
            if key not in record:
                raise ValueError(f"there is no {key!r}")
            if type(record[key]) not in (str, int, type(None)):
                raise ValueError(f"{key!r} is neither text nor an integer")
        labels = [None if record[key] is None else str(record[key]) for key in self.keys[:n_role]]
        return [[*labels, *map(record.get, self.keys[n_role:])]], 0


def _object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}, column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("this is no JSON object")
    return record
