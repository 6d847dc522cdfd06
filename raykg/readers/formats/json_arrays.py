"""JSON arrays of objects or of triples. Unlike JSON Lines, they can only be parsed whole."""

from __future__ import annotations

import json
import re
from typing import Any

from raykg.readers.files import Entry
from raykg.readers.formats.json_lines import open_json_lines
from raykg.readers.interface import EmptyPiece, Piece
from raykg.readers.memory import columns_of_rows, table_pieces
from raykg.readers.messages import blame_rows, shorten
from raykg.readers.options import Options

_BLANK = re.compile("[\ufeff \t\r\n]*")
_TOP_BYTES = 1 << 12


def open_json(file: Entry, options: Options) -> list[Piece]:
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
