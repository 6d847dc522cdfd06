"""How delimited text is cut into rows and fields, and where its top rows say that the triples are.

pyarrow wants rows of one width, keeps no line numbers and does not say which fields had quotes. To get all three, the
text is marked before it is parsed, with bytes that UTF-8 never uses.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.files import Entry
from raykg.readers.interface import NODE_ROLES, ROLES, blaming, shorten
from raykg.readers.marks import SIGNS, are_row_numbers, with_unread_marks
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.selection import (
    Selection,
    are_declared,
    hinted_roles,
    may_have_header,
    numbered,
    roles_by_name,
    select,
)
from raykg.readers.splits import SPLITS
from raykg.readers.text.blocks import N_TOP_ROWS, TOP_CHARS, TextBlock, TextSpan, count_lines, whole_lines

if TYPE_CHECKING:
    from raykg.kernels.fields import CutLines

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
        return len(self.fields) if self.fields[-1] else max(at + 1 for at, field in enumerate(self.fields) if field)

    def __str__(self) -> str:
        return shorten(list(self.fields))


@dataclass(frozen=True)
class ParsedRows:
    """Rows of any widths. Row `n` has `fields[starts[n]:starts[n + 1]]`, and begins on line `lines[n]`."""

    fields: pa.LargeStringArray
    starts: NDArray[np.int64]
    lines: NDArray[np.int64]

    def rows(self, first: int, n_row: int) -> list[Row]:
        """Up to `n_row` rows from the number `first` on, as Python's strings."""
        starts, lines = (values[first : first + n_row + 1].tolist() for values in (self.starts, self.lines))
        fields, offset = tuple(self.fields[starts[0] : starts[-1]].to_numpy(zero_copy_only=False)), starts[0]
        bounds = zip(lines, lines[1:], starts, starts[1:])
        return [Row(line, below - 1, fields[start - offset : end - offset]) for line, below, start, end in bounds]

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

    def blocks(self, span: TextSpan, width: int = 0, **size: int) -> Iterator[TextBlock]:
        """Blocks of whole rows, faster given their usual `width`. Refuses broken quoting, which pyarrow would pass."""
        unfinished = (
            "a quote is unclosed or misplaced: text follows a closing quote, or a space comes before an opening one. "
            f"Mend it, or if quotes are part of the labels, pass format='tsv', delimiter={self.delimiter!r}"
        )
        columns, may_cut = None, width and self.quoting and span.is_long

        def whole(data: bytes) -> int:
            nonlocal columns
            cut = self._cut(data[:end], width) if (end := whole_lines(data)) and may_cut else None
            columns = cut.columns if cut and cut.fits.all() else None
            return end if columns or not self.quoting else self._whole_rows(data)

        blocks = (TextBlock(block.line, block.data, columns) for block in span.blocks(whole, unfinished, **size))
        return map(_with_single_spaces, blocks) if self.in_runs else blocks

    def top_rows(self, span: TextSpan) -> Iterator[Row]:
        """The rows that are not blank, read in small steps for a caller that wants only the first few."""
        for block in self.blocks(span, first=TOP_CHARS):
            for row in self._one_by_one(block):
                is_excel_line = row.line == 1 and _EXCEL_DELIMITER.fullmatch(self.delimiter.join(row.fields))
                if any(row.fields) and not is_excel_line:
                    yield row

    def columns(
        self, block: TextBlock, width: int, is_long: bool, skips: Callable[[str], bool] | None = None
    ) -> list[pa.LargeStringArray]:
        """The fast way to parse a block. A row of another `width` raises `pa.ArrowInvalid`, unless `skips` takes it.

        If the input `is_long`, a kernel cuts up the block, unless its lines are unusual.
        """
        data, columns = block.data, block.columns
        if not columns and is_long and (cut := self._cut(data, width)).fits.mean() > 0.5:
            others = cut.other_lines(data).values()
            if skips and not all(skips(line.decode()) for line in others):
                raise pa.ArrowInvalid("some row needs a closer look")
            columns = cut.columns if skips or not others else None
        if not columns:
            columns = self._parse(data, width, True, skips and (lambda row: "skip" if skips(row.text) else "error"))
        if not any(pad.encode() in data for pad in PADDING if self.quoting or pad != self.delimiter):
            return columns
        if not any(map(_has_padding, columns)):
            return columns
        if (guarded := self._guarded(data)) != data:
            columns = self._parse(guarded, width, True)
        return [self._trimmed(column, guarded) for column in columns]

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

    def _one_by_one(self, block: TextBlock) -> Iterator[Row]:
        """Without quotes, Python splits a few lines in less time than it takes to set up a parser."""
        if self.quoting and b'"' in block.data:
            rows = self.rows(block)
            for first in range(0, len(rows.starts) - 1, N_TOP_ROWS):
                yield from rows.rows(first, N_TOP_ROWS)
            return
        padding = self._padding
        is_padded = any(pad.encode() in block.data for pad in padding)
        for number, line in enumerate(block.data.splitlines(), block.line):
            fields = line.decode().split(self.delimiter)
            yield Row(number, number, tuple([field.strip(padding) for field in fields] if is_padded else fields))

    def _cut(self, data: bytes, width: int) -> CutLines:
        from raykg.kernels.fields import cut_lines

        delimiter = self.delimiter.encode()
        gaps, stops = [b"", *[delimiter] * (width - 1), b""], delimiter + b'"' * self.quoting
        return cut_lines(data, gaps, stops, ord("\r") + 1, self.quoting)

    def _parse(
        self,
        data: bytes,
        width: int,
        skip_blank_lines: bool,
        on_other_width: Callable[[csv.InvalidRow], str] | None = None,
    ) -> list[pa.LargeStringArray]:
        names = [str(position) for position in range(width)]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if self.quoting else False,
                newlines_in_values=self.quoting,
                ignore_empty_lines=skip_blank_lines,
                invalid_row_handler=on_other_width,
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
        if b'"' not in data:
            return whole_lines(data)
        delimiter = f"\\x{ord(self.delimiter):02x}"
        field = f'(?:{_QUOTED}|[{self._padding}]*(?:[^"{PADDING}{delimiter}\r\n][^{delimiter}\r\n]*)?)'
        rows = f"\\A(?:{field}(?:{delimiter}{field})*[\r\n])*"
        # Arrow's regular expressions run in linear time, and many times as fast as Python's.
        rest = pc.replace_substring_regex(pa.array([data], pa.large_binary()), rows, "")
        return len(data) - int(pc.binary_length(rest)[0].as_py())


def choose_delimiter(span: TextSpan, candidates: str, n_field: int) -> str:
    """The delimiter that Excel declared, or else the candidate that splits most top rows in `n_field`, or in two."""
    top = span.top_lines(N_TOP_ROWS if len(candidates) > 1 else 0)
    if top and (declared := _EXCEL_DELIMITER.fullmatch(top[0])):
        return declared[1]
    if len(candidates) == 1:
        return candidates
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


def _has_padding(fields: pa.LargeStringArray) -> bool:
    """Whether some field may start or end with padding."""
    offsets = np.frombuffer(fields.buffers()[1], np.int64, len(fields) + 1, fields.offset * 8)
    text = np.frombuffer(fields.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    return len(text) > 0 and min(text.take(at, mode="clip").min() for at in (offsets, offsets - 1)) <= ord(" ")


def _with_single_spaces(block: TextBlock) -> TextBlock:
    data = block.data.replace(b"\t", b" ")
    text = np.frombuffer(data, np.uint8)
    is_space, is_blank = text == ord(" "), text <= ord(" ")
    if not (is_space[0] or (is_space[1:] & is_blank[:-1]).any() or (is_space[:-1] & is_blank[1:]).any()):
        return TextBlock(block.line, data)
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    for end in (b"\r", b"\n"):
        data = data.replace(end + b" ", end).replace(b" " + end, end)
    return TextBlock(block.line, data.lstrip(b" "))


_DASHES = re.compile(r"[\[(:]?[-=\u2013\u2014]+[\]):]?")


@dataclass(frozen=True)
class RowFormat:
    """A file's header, how many lines come before its triples, and how wide its rows are.

    A good row has at least `least_width` fields, and none after the first `most_filled` has any text.
    """

    header: tuple[str, ...] | None
    n_skipped_lines: int
    usual_width: int
    least_width: int
    most_filled: int


def find_row_format(file: Entry, top: list[Row], options: FileOptions) -> tuple[Selection, RowFormat]:
    """`top` starts at the header's line if the options give one."""
    if options.roles == NODE_ROLES:
        # `header` is the triples' option. Skipping a title is safe here: an entity that it hid would have no type.
        top = top[next((at for at, row in enumerate(top) if roles_by_name(row.fields, options)), 0) :]
    first = top[0]
    if all(len(row.fields) < 2 for row in top):
        raise file.error(
            f"expected {len(options.roles)} fields, found 1: {first}. {_how_to_split(top[-1])}", first.line
        )

    header = first.fields if _starts_with_header(file, top, options) else None
    names = header or numbered(_number_of_columns(file, top, options))
    # An unknown header leaves the usual order in force only if it has no column that is unaccounted for.
    trust_order = not header or min(len(header), 3) <= first.n_filled <= 3 + len(options.extra_by_name)
    with blaming(file.path, first.line):
        selection = select(names, options, file.partition, trust_order)

    heading = [first, *(row for row in top[1:2] if _is_rule(row, selection))] if header else []
    body, n_skipped_lines = top[len(heading) :], heading[-1].last_line if heading else first.line - 1
    selection = with_unread_marks(selection, lambda at: _column(body, at))
    if header and all(row.n_filled > len(header) for row in body) and _starts_with_row_names(body):
        raise file.error(
            f"expected {len(header)} fields, found {body[0].n_filled}: {body[0]}. The first may number the rows, as in "
            "R's files. Add a name to the header for each column that lacks one",
            body[0].line,
        )

    full_width = max(max(selection.positions.values()) + 1, first.n_filled if header else 0)
    most_filled = sys.maxsize if options.ragged else len(names)
    widths = [len(row.fields) for row in body if len(row.fields) >= full_width and row.n_filled <= most_filled]
    usual_width = _commonest(widths or [len(names)])
    may_be_short = options.ragged or options.roles == NODE_ROLES
    least_width = max(selection.labels.values()) + 1 if may_be_short else min(usual_width, len(names))
    return selection, RowFormat(header, n_skipped_lines, usual_width, least_width, most_filled)


def doubt_about_header(row: Row, reason: str) -> str:
    """The message for a row that may be a header, with the options that settle it either way."""
    return (
        f"{row} may be a header or a title: {reason}. If so, pass header={True if row.line == 1 else row.line}, and "
        "columns= unless the order is head, relation, tail. If it is a triple, pass header=False"
    )


def _how_to_split(row: Row) -> str:
    line = row.fields[0]
    if line.startswith(("<", "_:")) and line.endswith("."):
        return "If this is N-Triples, pass format='ntriples'"
    likely = likely_delimiter(line)
    return f"If another character separates them, pass delimiter={repr(likely) if likely else ''}"


def _starts_with_header(file: Entry, top: list[Row], options: FileOptions) -> bool:
    if options.header is False:
        return False
    may_have_one = options.names_columns or may_have_header(field for row in top for field in row.fields)
    header = next((row for row in top if roles_by_name(row.fields, options)), None) if may_have_one else None
    if header is top[0] or (are_declared(top[0].fields) and not any(are_declared(row.fields) for row in top[1:])):
        return True
    if header is not None:
        raise file.error(
            f"this looks like the header, below a title or other rows: {header}. Pass header={header.line} to skip "
            "what is above it, or header=False if it is a triple",
            header.line,
        )
    if options.header or options.names_columns or options.extra_by_name:
        return True
    if options.roles == NODE_ROLES:  # A header taken for a node is one that no triple has.
        return False
    full = next((row for row in top if row.n_filled >= len(ROLES)), None)  # Any above it are just bad rows.
    if full and full.fields[0].startswith("# "):
        raise file.error(doubt_about_header(full, "it reads like a comment"), full.line)
    if _reads_like_names(top):
        raise file.error(doubt_about_header(top[0], "it reads like column names, but is no known header"), top[0].line)
    return False


def _reads_like_names(top: list[Row]) -> bool:
    """Whether the first row has words such as `from` and `to`, and no other row shows that it is a triple."""
    first, *rest = (row.fields for row in top)
    if len(hinted_roles(first)) < 2:
        return False
    return not (any(row[1:2] == first[1:2] and row != first for row in rest) if rest else max(map(len, first)) == 1)


def _number_of_columns(file: Entry, top: list[Row], options: FileOptions) -> int:
    """For a file without a header."""
    widths = [len(row.fields) for row in top]
    if options.columns or options.implies_order:
        given = [at for at in (*(options.columns or ()), *options.further_positions) if isinstance(at, int)]
        # A column that only some rows have is there all the same. In ragged rows, an extra one may start further down.
        later = [at + 1 for at in (options.extra or {}).values() if options.ragged and isinstance(at, int)]
        return max(_commonest(widths), min(max(given, default=0) + 1, max(widths)), *later)
    n_column = min(len(options.roles), max(widths))
    if all(row.n_filled > n_column for row in top):
        advice = options.pass_columns + (_about_fourth_column(top) if options.roles == ROLES else "")
        raise file.error(f"found {top[0].n_filled} columns and no known header: {top[0]}. {advice}", top[0].line)
    return n_column


def _is_rule(row: Row, selection: Selection) -> bool:
    """Whether a row has only dashes for labels, as one that underlines the header or gives the columns' units does."""
    labels = [field for at, field in enumerate(row.fields) if at in selection.labels.values()]
    return any(map(_DASHES.fullmatch, row.fields)) and all(map(_DASHES.fullmatch, filter(None, labels)))


def _about_fourth_column(top: list[Row]) -> str:
    fourth = {field.lower() for field in _column(top, 3)}
    if are_row_numbers(_column(top, 0)):
        return ". If the first column numbers the rows, that is columns=(1, 2, 3)"
    if fourth <= SIGNS and not all(sign.startswith("-") for sign in fourth):
        return ". If 1 and -1 mark triples as true and false, pass truth_column=3"
    if fourth.issubset(SPLITS):
        return ". With columns=(0, 1, 2), the fourth gives each row its split"
    return ". Or to keep the fourth beside the usual three, name it, as in extra={'time': 3}; to forecast, time=3"


def _starts_with_row_names(rows: list[Row]) -> bool:
    """Whether the first column has rising numbers, as row numbers do even after some rows were filtered out."""
    first = _column(rows, 0)
    return len(first) > 1 and all(map(str.isdecimal, first)) and first == sorted(set(first), key=lambda n: (len(n), n))


def _column(rows: list[Row], at: int) -> list[str]:
    return [field for row in rows for field in row.fields[at : at + 1]]


def _commonest(widths: list[int]) -> int:
    return Counter(widths).most_common(1)[0][0]
