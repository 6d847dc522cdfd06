"""How delimited text is cut into rows and fields. pyarrow's CSV parser does the cutting.

pyarrow wants rows of one width, keeps no line numbers and does not say which fields had quotes. To get all three, the
text is marked before it is parsed, with bytes that UTF-8 never uses.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.messages import shorten
from raykg.readers.options import WHITESPACE
from raykg.readers.text.blocks import TextBlock, TextSpan, count_lines, whole_lines

PADDING = " \t"

_QUOTED = '"[^"]*(?:""[^"]*)*"'
_EXCEL_DELIMITER = re.compile(r'"?sep=([\t -~])"?[,;\s]*')
_GUARD = b"\xff"  # It goes between a quote and padding, so that trimming stops there.
_DELIMITER_LINE = b"\r\xfe\n"  # It replaces each delimiter, so that every field is a row of one column.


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
class ParsedRows:
    """Rows of any widths. Row `n` has `fields[starts[n]:starts[n + 1]]`, and begins on line `lines[n]`."""

    fields: pa.LargeStringArray
    starts: NDArray[np.int64]
    lines: NDArray[np.int64]

    def row(self, n: int) -> Row:
        """Row `n`, as Python's strings."""
        fields = self.fields[self.starts[n] : self.starts[n + 1]].to_pylist()
        return Row(int(self.lines[n]), int(self.lines[n + 1]) - 1, tuple(fields))

    def column(self, position: int) -> pa.LargeStringArray:
        """Each row's field at `position`, which is empty where the row is too short."""
        places = self.starts[:-1] + position
        return self.fields.take(pa.array(places, mask=places >= self.starts[1:])).fill_null("")

    def n_filled(self) -> NDArray[np.int64]:
        """`Row.n_filled` for each row, and 0 for a blank one."""
        ends = np.arange(1, len(self.fields) + 1) * (pc.binary_length(self.fields).to_numpy() > 0)
        counts: NDArray[np.int64] = np.maximum.reduceat(ends, self.starts[:-1]) - self.starts[:-1]
        return counts.clip(0)


@dataclass(frozen=True)
class Dialect:
    """The character between fields, whether quotes may enclose a field, and whether a run of spaces is one gap."""

    delimiter: str
    quoting: bool
    in_runs: bool = False

    def blocks(self, span: TextSpan) -> Iterator[TextBlock]:
        """Blocks of whole rows. Refuses broken quoting, which pyarrow would read past."""
        unfinished = (
            "a quote is unclosed or misplaced: text follows a closing quote, or a space comes before an opening one. "
            f"Mend it, or if quotes are part of the labels, pass format='tsv', delimiter={self.delimiter!r}"
        )
        blocks = span.blocks(self._whole_rows, unfinished)
        return map(_with_single_spaces, blocks) if self.in_runs else blocks

    def top_rows(self, span: TextSpan) -> Iterator[Row]:
        """The rows that are not blank, read in small steps for a caller that wants only the first few."""
        for rows in map(self.rows, self.blocks(span)):
            for row in map(rows.row, np.flatnonzero(rows.n_filled()).tolist()):
                if not (row.line == 1 and _EXCEL_DELIMITER.fullmatch(self.delimiter.join(row.fields))):
                    yield row

    def columns(self, block: TextBlock, width: int) -> list[pa.LargeStringArray]:
        """The fast way to parse a block. Raises `pa.ArrowInvalid` unless every row has `width` fields."""
        data = self._guarded(block.data)
        return [self._trimmed(column, data) for column in self._parse(data, width, skip_blank_lines=True)]

    def rows(self, block: TextBlock) -> ParsedRows:
        """Parses any block, a few times more slowly than `columns`."""
        data, delimiter = self._guarded(block.data), self.delimiter.encode()
        (parts,) = self._parse(data.replace(delimiter, _DELIMITER_LINE), 1, skip_blank_lines=False)
        is_field = np.asarray(pc.not_equal(parts.view(pa.large_binary()), _DELIMITER_LINE.strip()))
        starts = np.flatnonzero(np.append(np.append(True, is_field[:-1])[is_field], True))
        fields, lines = parts.filter(is_field), block.line + np.arange(len(starts))
        if self.quoting:
            fields = pc.replace_substring(fields, _DELIMITER_LINE, delimiter)
        if len(starts) <= count_lines(data):  # Some line ends are inside quotes.
            n_inside = pc.count_substring_regex(fields.view(pa.large_binary()), r"\r\n?|\n").to_numpy()
            lines += np.append(0, np.cumsum(n_inside))[starts]
        return ParsedRows(self._trimmed(fields, data), starts, lines)

    @property
    def _padding(self) -> str:
        return PADDING.replace(self.delimiter, "")

    def _parse(self, data: bytes, width: int, skip_blank_lines: bool) -> list[pa.LargeStringArray]:
        names = [str(position) for position in range(width)]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if self.quoting else False,
                newlines_in_values=self.quoting,
                ignore_empty_lines=skip_blank_lines,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _guarded(self, data: bytes) -> bytes:
        for pad in map(str.encode, self._padding if self.quoting and b'"' in data else ""):
            data = data.replace(b'"' + pad, b'"' + _GUARD + pad).replace(pad + b'"', pad + _GUARD + b'"')
        return data

    def _trimmed(self, fields: pa.LargeStringArray, data: bytes) -> pa.LargeStringArray:
        """Removes the padding outside quotes, and empties a field that has nothing but padding inside them."""
        if any(pad.encode() in data for pad in self._padding):
            fields = pc.ascii_trim(fields, self._padding)
        if self.quoting and b'"' in data:
            fields = pc.replace_substring(fields, _GUARD, "") if _GUARD in data else fields
            fields = pc.if_else(pc.equal(pc.ascii_ltrim(fields, PADDING), ""), "", fields)
        return fields

    def _whole_rows(self, data: bytes) -> int:
        """The length of the rows at the start of `data` that are complete and properly quoted."""
        if not self.quoting or b'"' not in data:
            return whole_lines(data)
        delimiter = f"\\x{ord(self.delimiter):02x}"
        field = f'(?:{_QUOTED}|[{self._padding}]*(?:[^"{PADDING}{delimiter}\r\n][^{delimiter}\r\n]*)?)'
        rows = f"\\A(?:{field}(?:{delimiter}{field})*[\r\n])*"
        # Arrow's regular expressions run in linear time, and many times as fast as Python's.
        rest = pc.replace_substring_regex(pa.array([data], pa.large_binary()), rows, "")
        return len(data) - int(pc.binary_length(rest)[0].as_py())


def choose_delimiter(span: TextSpan, candidates: str, n_field: int) -> str:
    """The delimiter that Excel declared, or else the candidate that splits most top rows in `n_field`, or in two."""
    top = span.top_lines()
    if top and (declared := _EXCEL_DELIMITER.fullmatch(top[0])):
        return declared[1]
    unquoted = [line for line in re.sub(_QUOTED, "_", "\n".join(top)).split("\n") if line.strip(f"{candidates} ")]
    for n_gap in (n_field - 1, 1):
        votes = {candidate: sum(line.count(candidate) >= n_gap for line in unquoted) for candidate in candidates}
        best, *tied = (candidate for candidate in candidates if votes[candidate] == max(votes.values()))
        if votes[best] and tied:
            raise span.file.error(f"both {best!r} and {tied[0]!r} could separate its fields. Say which with delimiter=")
        if votes[best]:
            return best
    return candidates[0]


def likely_delimiter(line: str) -> str | None:
    """What seems to separate the fields of a line, for a message or where something else will confirm it."""
    likely = next((each for n_gap in (2, 1) for each in "\t,;| " if line.count(each) >= n_gap), None)
    return WHITESPACE if likely == " " and "  " in line else likely


def _with_single_spaces(block: TextBlock) -> TextBlock:
    data = block.data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    for end in (b"\r", b"\n"):
        data = data.replace(end + b" ", end).replace(b" " + end, end)
    return TextBlock(block.line, data.lstrip(b" "))
