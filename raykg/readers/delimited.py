"""TSV and CSV."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raykg.readers.blocks import N_TOP_ROWS, Block, Span, TextPiece
from raykg.readers.files import Entry
from raykg.readers.interface import Nothing, Piece, Skipped
from raykg.readers.layout import Layout, find_layout
from raykg.readers.messages import TO_SKIP
from raykg.readers.options import Options
from raykg.readers.tables import has_labels
from raykg.readers.text import PADDING, Dialect, Row, choose_delimiter

_PADDING_AT_A_QUOTE = re.compile(f'"[{PADDING}]|[{PADDING}]"'.encode())


def open_tsv(file: Entry, options: Options) -> list[Piece]:
    return _open(file, options, "\t", quoting=False)


def open_csv(file: Entry, options: Options) -> list[Piece]:
    return _open(file, options, ",;\t", quoting=True)


@dataclass(frozen=True)
class DelimitedPiece(TextPiece):
    dialect: Dialect
    layout: Layout
    skip_bad_rows: bool

    def top_triples(self) -> list[Row]:
        """The good rows among the first few."""
        rows = itertools.islice(self.dialect.top_rows(self.span), N_TOP_ROWS)
        return [row for row in rows if row.line > self.layout.n_skipped_lines and not self.layout.problem(row)]

    def line_with(self, role: str, label: str) -> int:
        """The first line of the span on which a good row has `label` as its `role`."""
        position = self.layout.positions[self.layout.roles.index(role)]
        blocks = (self._below_header(block) for block in self.dialect.blocks(self.span) if label.encode() in block.data)
        rows = (row for block in blocks for row in self.dialect.rows(block) if not self.layout.problem(row))
        return next(row.line for row in rows if row.fields[position] == label)

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for block in self.dialect.blocks(self.span):
            block = self._below_header(block)
            if not block.data:
                continue
            fields, n_ragged = self._parse(block)
            table, n_incomplete = _select(fields, self.layout)
            if n_bad := n_ragged + n_incomplete:
                if not self.skip_bad_rows:
                    raise self._first_fault(block)
                skipped.rows[self.name] += n_bad
            yield table

    def _below_header(self, block: Block) -> Block:
        n_above = self.layout.n_skipped_lines + 1 - block.line
        if self.span.start or n_above <= 0:
            return block
        return Block(self.span, block.line + n_above, b"".join(block.data.splitlines(keepends=True)[n_above:]))

    def _parse(self, block: Block) -> tuple[list[pa.ChunkedArray], int]:
        """The fields as in a `Row`, and the number of rows that were dropped for having too many or too few."""
        delimiter, n_ragged, is_uneven = self.dialect.delimiter, 0, False

        def drop(row: csv.InvalidRow) -> str:
            nonlocal n_ragged, is_uneven
            if row.text.strip(PADDING + delimiter + '"' * self.dialect.quoting):
                n_ragged += 1
                may_trail = row.actual_columns < self.layout.width or row.text.rstrip(' "').endswith(delimiter)
                is_uneven |= may_trail and row.actual_columns >= self.layout.least_width
            return "skip"

        names = [str(position) for position in range(self.layout.width)]
        fields = csv.read_csv(
            pa.BufferReader(block.data),
            csv.ReadOptions(column_names=names, block_size=len(block.data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if self.dialect.quoting else False,
                newlines_in_values=self.dialect.quoting,
                invalid_row_handler=drop,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        ).columns
        may_be_padded = self.dialect.quoting or any(c.encode() in block.data for c in PADDING if c != delimiter)
        trimmed = [pc.ascii_trim(field, PADDING) for field in fields] if may_be_padded else fields
        is_padded = self.dialect.quoting and any(trimmed[at] != fields[at] for at in self.layout.positions)
        if is_uneven or (is_padded and _PADDING_AT_A_QUOTE.search(block.data)):
            return self._parse_by_row(block)
        return trimmed, n_ragged

    def _parse_by_row(self, block: Block) -> tuple[list[pa.ChunkedArray], int]:
        """`_parse`, slowly. pyarrow takes no uneven trailing separators, and does not say which fields had quotes."""
        layout, rows = self.layout, list(self.dialect.rows(block))
        fitting = [
            row.fields for row in rows if len(row.fields) >= layout.least_width and row.n_filled <= layout.n_column
        ]
        columns = ([fields[at] for fields in fitting] for at in range(layout.least_width))
        return [pa.chunked_array([column], pa.large_string()) for column in columns], len(rows) - len(fitting)

    def _first_fault(self, block: Block) -> ValueError:
        row, problem = next((row, problem) for row in self.dialect.rows(block) if (problem := self.layout.problem(row)))
        hint = ""
        if row.line == 1 and not self.span.start:
            hint = " If it is a title above a header, pass the header's line as header=."
        elif not self.dialect.quoting and any(field.startswith('"') for field in row.fields):
            hint = " If quotes enclose its fields, pass format='csv'."
        return self.span.error(f"{problem}: {row}.{hint} {TO_SKIP}", row.line)


def _open(file: Entry, options: Options, delimiters: str, quoting: bool) -> list[Piece]:
    whole = Span(file, options.encoding)
    dialect = Dialect(options.delimiter or choose_delimiter(whole, delimiters, len(options.roles)), quoting)
    top = _top_rows(whole, dialect, options.header)
    if not top:
        return [Nothing(file.path)]
    if not quoting and options.format is None and all(map(_is_all_quoted, top)):
        raise file.error(
            "every field is in quotes, but TSV has no quoting. Pass format='csv' to remove them, or format='tsv' to "
            "keep them in the labels",
            top[0].line,
        )
    layout = find_layout(file, top, options)
    # A line end may be inside quotes, so only a reader that starts at the top knows where a quoted file's rows end.
    spans = [whole] if quoting else whole.split(layout.n_skipped_lines)
    return [DelimitedPiece(file.path, span.n_bytes, span, dialect, layout, options.skip_bad_rows) for span in spans]


def _top_rows(span: Span, dialect: Dialect, header: bool | int | None) -> list[Row]:
    rows = itertools.dropwhile(lambda row: row.line < (header or 1), dialect.top_rows(span))
    top = list(itertools.islice(rows, N_TOP_ROWS))
    if header and header is not True and top and top[0].line != header:
        raise span.error(f"header={header}, but no row starts on this line", header)
    if header and not top and any(dialect.top_rows(span)):
        raise span.file.error(f"header={header}, but the rows end before that line")
    return top


def _is_all_quoted(row: Row) -> bool:
    return len(row.fields) >= 3 and all(field[0] == field[-1] == '"' for field in row.fields if field)


def _select(fields: list[pa.ChunkedArray], layout: Layout) -> tuple[pa.Table, int]:
    """The triples, and the number of rows that are neither triples nor blank. `Layout.problem` says why."""
    table = pa.table([fields[position] for position in layout.positions], names=layout.roles)
    filled = [pc.not_equal(field, "") for field in fields]
    demands = [has_labels(table), *map(pc.invert, filled[layout.n_column :])]
    if header := layout.header:
        demands.append(functools.reduce(pc.or_, (pc.not_equal(fields[at], header[at]) for at in layout.positions)))
    good = functools.reduce(pc.and_, demands)
    n_good = _count(good)
    return table if n_good == len(table) else table.filter(good), _count(functools.reduce(pc.or_, filled)) - n_good


def _count(mask: pa.ChunkedArray) -> int:
    return int(pc.sum(mask, min_count=0).as_py())
