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
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.lines import LinePiece


def open_json_lines(file: Entry, options: Options) -> list[Piece]:
    whole = TextSpan(file, options.encoding)
    top = whole.top_lines()
    if not any(map(str.strip, top)):
        return [EmptyPiece(file.path)]
    examples: dict[str, Any] = {}
    for line in top:
        with contextlib.suppress(ValueError):  # The piece reports it, or skips it.
            examples.update(_object(line))
    number, first = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    if not examples:
        raise file.error(f"JSON Lines has one whole object on each line, but this is {shorten(first)}", number)
    names = list(examples)
    with blaming(file.path, number):
        keys = [names[position] for position in pick(names, options)]
    schema = pa.schema([(key, pa.int64() if type(examples[key]) is int else pa.large_string()) for key in keys])
    return [JsonLines(file.path, span.n_bytes, span, options, schema) for span in whole.split()]


@dataclass(frozen=True)
class JsonLines(LinePiece):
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
        return pa.table([table[key].cast(pa.large_string()) for key in self.schema.names], self.options.all_roles), 0

    def _parse_line(self, line: bytes) -> tuple[list[list[str | None]], int]:
        record = _object(line.decode())
        for key in self.schema.names:
            if key not in record:
                raise ValueError(f"there is no {key!r}")
            if type(record[key]) not in (str, int, type(None)):
                raise ValueError(f"{key!r} is neither text nor an integer")
        return [[None if record[key] is None else str(record[key]) for key in self.schema.names]], 0


def _object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}, column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("this is no JSON object")
    return record
