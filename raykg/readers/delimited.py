"""TSV and CSV."""

from __future__ import annotations

import codecs
import functools
import itertools

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raykg.readers.columns import ROLES, Triples, no_triples
from raykg.readers.files import Entry
from raykg.readers.layout import Layout, doubtful_header, find_layout
from raykg.readers.options import Options
from raykg.readers.text import N_TOP_ROWS, PADDING, Row, Text, choose_delimiter


def read_tsv(file: Entry, options: Options) -> Triples:
    delimiter = options.delimiter or choose_delimiter(file, options.encoding, "\t")
    return _read(Text(file, options.encoding, delimiter, quoting=False), options)


def read_csv(file: Entry, options: Options) -> Triples:
    delimiter = options.delimiter or choose_delimiter(file, options.encoding, ",;\t")
    return _read(Text(file, options.encoding, delimiter, quoting=True), options)


def _read(text: Text, options: Options) -> Triples:
    top = _top_rows(text, options.header)
    if not top:
        return Triples(no_triples())
    if not text.quoting and options.format is None and all(map(_is_all_quoted, top)):
        raise text.file.error(
            "every field is in quotes, but TSV has no quoting. Pass format='csv' to remove them, or format='tsv' to "
            "keep them in the labels",
            top[0].line,
        )
    layout = find_layout(text.file, top, options)
    if layout.columns.header and len(top) == 1:
        return Triples(no_triples(), layout.columns)

    ragged = _RaggedRows(text.delimiter)
    try:
        fields = _parse(text, layout, ragged)
    except (pa.ArrowInvalid, UnicodeError) as error:
        _check_each_row(text, layout, options)
        raise text.file.error(str(error)) from error
    table, n_incomplete = _select(fields, layout)
    n_bad = ragged.count + n_incomplete

    doubtful_quotes = text.quoting and (ragged.has_quote or any(map(_has_doubtful_quote, fields)))
    if doubtful_quotes or (n_bad and not options.skip_bad_rows):
        _check_each_row(text, layout, options)
    if n_bad and not options.skip_bad_rows:
        raise text.file.error(f"{n_bad} rows are not triples. Pass skip_bad_rows=True to leave them out")
    first = next((row for row in top if not layout.problem(row)), None)
    if first and options.header is None and not layout.columns.header and _first_is_odd(table):
        raise doubtful_header(text.file, first, "no other row has any of its labels")
    return Triples(table, layout.columns, n_bad)


def _top_rows(text: Text, header: bool | int | None) -> list[Row]:
    rows = itertools.dropwhile(lambda row: row.line < (header or 1), text.rows())
    top = list(itertools.islice(rows, N_TOP_ROWS))
    if header and header is not True and top and top[0].line != header:
        raise text.file.error(f"header={header}, but no row starts on this line", header)
    if header and not top and any(text.rows()):
        raise text.file.error(f"header={header}, but the rows end before that line")
    return top


def _is_all_quoted(row: Row) -> bool:
    return len(row.fields) >= 3 and all(field[0] == field[-1] == '"' for field in row.fields if field)


class _RaggedRows:
    """Counts the rows that pyarrow drops for having the wrong number of fields."""

    def __init__(self, delimiter: str) -> None:
        self._blank = PADDING + delimiter
        self.count = 0
        self.has_quote = False

    def __call__(self, row: csv.InvalidRow) -> str:
        self.count += bool(row.text.strip(self._blank))
        self.has_quote |= '"' in row.text
        return "skip"


def _parse(text: Text, layout: Layout, ragged: _RaggedRows) -> list[pa.ChunkedArray]:
    names = [str(position) for position in range(layout.width)]
    # pyarrow takes plain UTF-8 on trust, and prints a traceback if a ragged row is not. This codec checks it first.
    encoding = "utf-8-sig" if codecs.lookup(text.encoding).name == "utf-8" else text.encoding
    with text.file.open() as stream:
        table = csv.read_csv(
            stream,
            # One thread, because `ragged` counts without a lock.
            csv.ReadOptions(column_names=names, skip_rows=layout.n_skipped_lines, encoding=encoding, use_threads=False),
            csv.ParseOptions(
                delimiter=text.delimiter,
                quote_char='"' if text.quoting else False,
                newlines_in_values=text.quoting,
                invalid_row_handler=ragged,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    return list(table.columns)


def _select(fields: list[pa.ChunkedArray], layout: Layout) -> tuple[pa.Table, int]:
    """The triples, and the number of rows that are neither triples nor blank. `Layout.problem` says why."""
    fields = [pc.ascii_trim(field, PADDING) for field in fields]
    filled = [pc.not_equal(field, "") for field in fields]
    positions, header = layout.columns.positions, layout.columns.header
    demands = [filled[position] for position in positions] + [pc.invert(spare) for spare in filled[layout.n_column :]]
    if header:
        demands.append(functools.reduce(pc.or_, (pc.not_equal(fields[at], header[at]) for at in positions)))
    good = functools.reduce(pc.and_, demands)
    table = pa.table([fields[position] for position in positions], names=ROLES)
    n_good = _count(good)
    return table if n_good == len(table) else table.filter(good), _count(functools.reduce(pc.or_, filled)) - n_good


def _has_doubtful_quote(field: pa.ChunkedArray) -> bool:
    """An unclosed quote swallows the lines after it, and a quote after a space stays in the label."""
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in field.chunks)  # Far quicker than pyarrow's search.
    return any(b"\n" in each or b"\r" in each for each in contents) or _count(pc.starts_with(field, ' "')) > 0


def _check_each_row(text: Text, layout: Layout, options: Options) -> None:
    """Raises at the first fault. Faults of encoding and quoting are never skipped: they spoil more than one row."""
    for row in text.rows():
        if not options.skip_bad_rows and row.line > layout.n_skipped_lines and (problem := layout.problem(row)):
            title = " If it is a title above a header, pass the header's line as header=." if row.line == 1 else ""
            raise text.file.error(f"{problem}: {row}.{title} To leave out bad rows, pass skip_bad_rows=True", row.line)


def _first_is_odd(table: pa.Table) -> bool:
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
