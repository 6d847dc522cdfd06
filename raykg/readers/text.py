"""Delimited text: its quoting, and its rows one at a time with their line numbers, which pyarrow does not keep.

Going row by row is slow, so it is only for the top of a file, and for a block that pyarrow cannot read rightly.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.blocks import TOP_CHARS, Block, Span, UnfinishedRow, count_lines, whole_lines
from raykg.readers.messages import shorten

PADDING = " \t"

_QUOTED = '"[^"]*(?:""[^"]*)*"'
_EXCEL_DELIMITER = re.compile(r'"?sep=([\t -~])"?[,;\s]*')


class Row(NamedTuple):
    """A row's first and last physical line, counted from 1, and its fields without the padding outside quotes."""

    line: int
    last_line: int
    fields: tuple[str, ...]

    @property
    def n_filled(self) -> int:
        """The number of fields, without those that trailing separators add."""
        return max(position + 1 for position, field in enumerate(self.fields) if field)

    def __str__(self) -> str:
        return shorten(list(self.fields))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool

    def blocks(self, span: Span, n_chars: int | None = None) -> Iterator[Block]:
        """Blocks of whole rows. Refuses broken quoting, which pyarrow would read past."""
        try:
            yield from span.blocks(self._whole_rows, n_chars)
        except UnfinishedRow as row:
            raise span.error(
                "a quote is unclosed or misplaced: text follows a closing quote, or a space comes before an opening "
                f"one. Mend it, or if quotes are part of the labels, pass format='tsv', delimiter={self.delimiter!r}",
                row.line,
            ) from None

    def top_rows(self, span: Span) -> Iterator[Row]:
        """The rows of a span, read in small steps for a caller that wants only the first few."""
        return (row for block in self.blocks(span, TOP_CHARS) for row in self.rows(block))

    def rows(self, block: Block) -> Iterator[Row]:
        """The rows that are not blank."""
        delimiter = re.escape(self.delimiter)
        quoted = _QUOTED if self.quoting else "(?!)"
        line, n_inner_lines, fields = block.line, 0, []
        for match in re.finditer(f"(?:({quoted})|([^{delimiter}\r\n]*))({delimiter}|\r\n?|\n)", block.data.decode()):
            in_quotes, plain, end = match.groups()
            if in_quotes:
                plain = in_quotes[1:-1].replace('""', '"')
                n_inner_lines += count_lines(plain.encode())
            bare = plain.strip(PADDING)
            fields.append(plain if in_quotes and bare else bare)
            if end != self.delimiter:
                if any(fields) and not (line == 1 and _EXCEL_DELIMITER.fullmatch(self.delimiter.join(fields))):
                    yield Row(line, line + n_inner_lines, tuple(fields))
                line, n_inner_lines, fields = line + n_inner_lines + 1, 0, []

    def _whole_rows(self, data: bytes) -> int:
        if not self.quoting or b'"' not in data:
            return whole_lines(data)
        delimiter = f"\\x{ord(self.delimiter):02x}"
        padding = "[" + PADDING.replace(self.delimiter, "") + "]*"
        field = f'(?:{_QUOTED}|{padding}(?:[^"{PADDING}{delimiter}\r\n][^{delimiter}\r\n]*)?)'
        rows = f"\\A(?:{field}(?:{delimiter}{field})*[\r\n])*"
        # Arrow's regular expressions run in linear time, and many times as fast as Python's.
        rest = pc.replace_substring_regex(pa.array([data], pa.large_binary()), rows, "")
        return len(data) - int(pc.binary_length(rest)[0].as_py())


def choose_delimiter(span: Span, candidates: str, n_field: int) -> str:
    """The delimiter that Excel declared, or else the candidate that splits most of the top rows into `n_field`."""
    top = span.top_lines()
    if top and (declared := _EXCEL_DELIMITER.fullmatch(top[0])):
        return declared[1]
    unquoted = [line for line in re.sub(_QUOTED, "_", "\n".join(top)).split("\n") if line.strip(f"{candidates} ")]
    votes = {candidate: sum(line.count(candidate) >= n_field - 1 for line in unquoted) for candidate in candidates}
    best, *tied = (candidate for candidate in candidates if votes[candidate] == max(votes.values()))
    if tied and votes[best]:
        raise span.file.error(f"both {best!r} and {tied[0]!r} could separate its fields. Say which with delimiter=")
    return best
