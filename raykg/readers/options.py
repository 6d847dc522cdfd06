"""What a caller can say about the files to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raykg import checks


class Options:
    """The keywords of `KGDataset.read`. All are checked here but `format`, which the registry of formats checks."""

    def __init__(
        self,
        format: str | None,
        columns: Sequence[str | int] | None,
        delimiter: str | None,
        header: bool | int | None,
        encoding: str,
        skip_bad_rows: bool,
    ) -> None:
        self.format = format
        self.columns = None if columns is None else _columns(columns)
        self.delimiter = None if delimiter is None else _delimiter(delimiter)
        self.header = header if header is None or isinstance(header, bool) else _header_line(header)
        self.encoding = _encoding(encoding)
        self.skip_bad_rows = checks.flag("skip_bad_rows", skip_bad_rows)
        self.names_columns = any(isinstance(column, str) for column in self.columns or ())
        if self.names_columns and header is False:
            raise ValueError("with header=False, columns must be positions counted from 0, not names")


def _columns(columns: Any) -> tuple[str | int, ...]:
    if isinstance(columns, (str, bytes)) or not isinstance(columns, Sequence):
        raise TypeError(f"columns must be a list or tuple of three names or positions, not {columns!r}")
    if len(columns) != 3:
        raise ValueError(f"columns must give three columns (head, relation, tail), not {columns!r}")
    return tuple(c if isinstance(c, str) else checks.integer("a position in columns", c) for c in columns)


def _delimiter(delimiter: str) -> str:
    checks.instance("delimiter", delimiter, str)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '\0\r\n"':
        raise ValueError(f"delimiter must be one ASCII character, and no quote or line end, not {delimiter!r}")
    return delimiter


def _header_line(header: Any) -> int:
    # To pandas, 0 means that the first line is a header. Taking it for False would turn that line into a triple.
    if header == 0:
        raise ValueError("header must be True, False or the header's line, counted from 1, not 0")
    return checks.integer("header", header, 1)


def _encoding(encoding: str) -> str:
    try:
        "".encode(checks.instance("encoding", encoding, str))
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as 'utf-16', not {encoding!r}") from None
    return encoding
