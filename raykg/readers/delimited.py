"""TSV and CSV."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raykg.readers.blocks import Block, Span, TextPiece
from raykg.readers.columns import check_agreement
from raykg.readers.files import Entry
from raykg.readers.interface import MAX_LABEL_BYTES, ROLES, Nothing, Piece, Skipped
from raykg.readers.layout import Layout, doubtful_header, find_layout
from raykg.readers.options import Options
from raykg.readers.text import N_TOP_ROWS, PADDING, Dialect, Row, choose_delimiter


def open_tsv(file: Entry, options: Options) -> list[Piece]:
    return _open(file, options, "\t", quoting=False)


def open_csv(file: Entry, options: Options) -> list[Piece]:
    return _open(file, options, ",;\t", quoting=True)


def check_headers(pieces: Sequence[Piece], options: Options) -> None:
    """Refuses what only shows when the files of an input are seen together."""
    firsts = [piece for piece in pieces if isinstance(piece, DelimitedPiece) and piece.span.start == 0]
    check_agreement({piece.span.file: piece.layout.columns for piece in firsts})
    for piece in firsts:
        if options.header is None and not piece.layout.columns.header:
            batch = next(piece.batches(), None)
            if batch and _first_is_odd(batch):
                first = next(row for row in piece.dialect.top_rows(piece.span) if not piece.layout.problem(row))
                raise doubtful_header(piece.span.file, first, "no other row has any of its labels")


@dataclass(frozen=True)
class DelimitedPiece(TextPiece):
    dialect: Dialect
    layout: Layout
    skip_bad_rows: bool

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
        """The fields without padding, and the number of rows that were dropped for having too many or too few."""
        delimiter, n_ragged = self.dialect.delimiter, 0

        def drop(row: csv.InvalidRow) -> str:
            nonlocal n_ragged
            n_ragged += bool(row.text.strip(PADDING + delimiter + '"' * self.dialect.quoting))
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
        return [pc.ascii_trim(field, PADDING) for field in fields] if may_be_padded else fields, n_ragged

    def _first_fault(self, block: Block) -> ValueError:
        row, problem = next((row, problem) for row in self.dialect.rows(block) if (problem := self.layout.problem(row)))
        at_top = row.line == 1 and not self.span.start
        title = " If it is a title above a header, pass the header's line as header=." if at_top else ""
        return self.span.error(f"{problem}: {row}.{title} To leave out bad rows, pass skip_bad_rows=True", row.line)


def _open(file: Entry, options: Options, delimiters: str, quoting: bool) -> list[Piece]:
    whole = Span(file, options.encoding)
    dialect = Dialect(options.delimiter or choose_delimiter(whole, delimiters), quoting)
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
    spans = [whole] if quoting else whole.split()
    return [DelimitedPiece(span, dialect, layout, options.skip_bad_rows) for span in spans]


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
    lengths = [pc.binary_length(field) for field in fields]
    filled = [pc.greater(length, 0) for length in lengths]
    positions, header = layout.columns.positions, layout.columns.header
    demands = [pc.and_(filled[at], pc.less_equal(lengths[at], MAX_LABEL_BYTES)) for at in positions]
    demands += [pc.invert(spare) for spare in filled[layout.n_column :]]
    if header:
        demands.append(functools.reduce(pc.or_, (pc.not_equal(fields[at], header[at]) for at in positions)))
    good = functools.reduce(pc.and_, demands)
    table = pa.table([fields[position] for position in positions], names=ROLES)
    n_good = _count(good)
    return table if n_good == len(table) else table.filter(good), _count(functools.reduce(pc.or_, filled)) - n_good


def _first_is_odd(table: pa.RecordBatch) -> bool:
    """Whether the first row shares no label with the rest, in a graph where nine rows in ten share a relation."""
    head, relation, tail = table.columns
    if _count(pc.equal(relation, relation[0])) > 1:
        return False
    entities = pa.array([head[0].as_py(), tail[0].as_py()], head.type)
    if _count(pc.is_in(head[1:], entities)) or _count(pc.is_in(tail[1:], entities)):
        return False
    return 10 * _count(pc.equal(pc.value_counts(relation).field("counts"), 1)) <= len(table)


def _count(mask: pa.ChunkedArray) -> int:
    return int(pc.sum(mask, min_count=0).as_py())
