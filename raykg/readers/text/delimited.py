"""Reads TSV and CSV files as pieces."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.readers.files import Entry
from raykg.readers.interface import EmptyPiece, Piece, Skipped
from raykg.readers.messages import TO_SKIP
from raykg.readers.options import Options
from raykg.readers.tables import has_labels
from raykg.readers.text.blocks import N_TOP_ROWS, TextBlock, TextPiece, TextSpan
from raykg.readers.text.dialect import Dialect, ParsedRows, Row, choose_delimiter
from raykg.readers.text.row_format import RowFormat, find_row_format


@dataclass(frozen=True)
class DelimitedPiece(TextPiece):
    """A span of a TSV or CSV file."""

    dialect: Dialect
    row_format: RowFormat
    skip_bad_rows: bool

    def top_triples(self) -> list[Row]:
        """The good rows among the first few."""
        rows = itertools.islice(self.dialect.top_rows(self.span), N_TOP_ROWS)
        return [row for row in rows if row.line > self.row_format.n_skipped_lines and not self.row_format.problem(row)]

    def line_with(self, role: str, label: str) -> int:
        """The first line of the span on which a good row has `label` as its `role`."""
        for rows in map(self.dialect.rows, self._blocks()):
            table, is_good = self._judge(rows)
            if (n := pc.index(pc.and_(is_good, pc.equal(table[role], label)), True).as_py()) >= 0:
                return int(rows.lines[n])
        raise self.span.file.error("the file changed while it was being read")

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for block in self._blocks():
            table = self._read_clean(block)
            yield self._read_any(block, skipped) if table is None else table

    def _blocks(self) -> Iterator[TextBlock]:
        """The blocks, without the header and what is above it."""
        for block in self.dialect.blocks(self.span):
            n_above = 0 if self.span.start else self.row_format.n_skipped_lines + 1 - block.line
            if n_above <= 0:
                yield block
            elif data := b"".join(block.data.splitlines(keepends=True)[n_above:]):
                yield TextBlock(block.line + n_above, data)

    def _read_clean(self, block: TextBlock) -> pa.Table | None:
        """The triples of a block in which every row is good and has the usual width. None for any other block."""
        try:
            columns = self.dialect.columns(block, self.row_format.width)
        except pa.ArrowInvalid:
            return None
        table, is_good = self._select(columns.__getitem__)
        is_too_wide = any(pc.max(pc.binary_length(field)).as_py() for field in columns[self.row_format.n_column :])
        return table if pc.all(is_good).as_py() and not is_too_wide else None

    def _read_any(self, block: TextBlock, skipped: Skipped) -> pa.Table:
        rows = self.dialect.rows(block)
        table, is_good = self._judge(rows)
        bad = np.flatnonzero(~is_good & (rows.n_filled() > 0))
        if len(bad):
            if not self.skip_bad_rows:
                raise self._error(rows.row(bad[0]))
            skipped.rows[self.name] += len(bad)
        return table.filter(is_good)

    def _judge(self, rows: ParsedRows) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Every row's labels, and whether the row is good. `RowFormat.problem` says the same in words."""
        table, is_good = self._select(rows.column)
        fits = (np.diff(rows.starts) >= self.row_format.least_width) & (rows.n_filled() <= self.row_format.n_column)
        return table, np.asarray(is_good) & fits

    def _select(self, column_at: Callable[[int], pa.Array]) -> tuple[pa.Table, pa.ChunkedArray]:
        """Every row's columns, and whether its labels are all there and are not the header again."""
        positions, header = self.row_format.positions, self.row_format.header
        table = pa.table(list(map(column_at, positions)), self.row_format.roles)
        is_good = has_labels(table)
        if header:
            differs = (pc.not_equal(column, header[at]) for column, at in zip(table.columns, positions))
            is_good = pc.and_(is_good, functools.reduce(pc.or_, differs))
        for name, position in self.row_format.extra:
            column = column_at(position)
            table = table.append_column(name, pc.if_else(pc.equal(column, ""), None, column))
        return table, is_good

    def _error(self, row: Row) -> ValueError:
        hint = ""
        if row.line == 1 and not self.span.start:
            hint = " If it is a title above a header, pass the header's line as header=."
        elif not self.dialect.quoting and any(field.startswith('"') for field in row.fields):
            hint = " If quotes enclose its fields, pass format='csv'."
        return self.span.error(f"{self.row_format.problem(row)}: {row}.{hint} {TO_SKIP}", row.line)


def open_delimited(file: Entry, options: Options, delimiters: str = "\t", quoting: bool = False) -> list[Piece]:
    """By default, the file is TSV. The top rows decide among several `delimiters`."""
    whole = TextSpan(file, options.encoding)
    dialect = Dialect(options.delimiter or choose_delimiter(whole, delimiters, len(options.roles)), quoting)
    top = _top_rows(whole, dialect, options.header)
    if not top:
        return [EmptyPiece(file.path)]
    if not quoting and options.format is None and all(map(_is_all_quoted, top)):
        raise file.error(
            "every field is in quotes, but TSV has no quoting. Pass format='csv' to remove them, or format='tsv' to "
            "keep them in the labels",
            top[0].line,
        )
    row_format = find_row_format(file, top, options)
    # A line end may be inside quotes, so only a reader that starts at the top knows where a quoted file's rows end.
    spans = [whole] if quoting else whole.split(row_format.n_skipped_lines)
    return [DelimitedPiece(file.path, span.n_bytes, span, dialect, row_format, options.skip_bad_rows) for span in spans]


def _top_rows(span: TextSpan, dialect: Dialect, header: bool | int | None) -> list[Row]:
    rows = itertools.dropwhile(lambda row: row.line < (header or 1), dialect.top_rows(span))
    top = list(itertools.islice(rows, N_TOP_ROWS))
    if header and header is not True and top and top[0].line != header:
        raise span.error(f"header={header}, but no row starts on this line", header)
    if header and not top and any(dialect.top_rows(span)):
        raise span.file.error(f"header={header}, but the rows end before that line")
    return top


def _is_all_quoted(row: Row) -> bool:
    return len(row.fields) >= 3 and all(field[0] == field[-1] == '"' for field in row.fields if field)
