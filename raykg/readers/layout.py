"""Works out from the top rows of delimited text where its triples are. What is ambiguous is refused, not guessed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from raykg.readers.columns import Columns, find_by_name, hinted_roles
from raykg.readers.files import Entry
from raykg.readers.interface import MAX_LABEL_BYTES, ROLES
from raykg.readers.options import Options
from raykg.readers.text import Row

_PASS_COLUMNS = "Pass columns=(head, relation, tail), as names or as positions counted from 0"


@dataclass(frozen=True)
class Layout:
    """After `n_skipped_lines`, rows have `width` fields. Those from `n_column` on are only trailing separators."""

    columns: Columns
    n_skipped_lines: int
    n_column: int
    width: int

    def problem(self, row: Row) -> str | None:
        """Why a row is no triple, if it is not."""
        if len(row.fields) != self.width:
            return f"expected {self.width} fields, found {len(row.fields)}"
        if row.n_filled > self.n_column:
            return f"expected {self.n_column} fields, found {row.n_filled}"
        for role, position in zip(ROLES, self.columns.positions):
            if not row.fields[position]:
                return f"the {role} is empty"
            if len(row.fields[position].encode()) > MAX_LABEL_BYTES:
                return f"the {role} is longer than the limit of {MAX_LABEL_BYTES >> 20} MiB"
        header = self.columns.header
        if header and all(row.fields[position] == header[position] for position in self.columns.positions):
            return "the header is repeated"
        return None


def find_layout(file: Entry, top: list[Row], options: Options) -> Layout:
    """`top` starts at the header's line if the options give one."""
    first = top[0]
    if all(len(row.fields) < 3 for row in top):
        raise _too_few_fields(file, first)
    if _starts_with_header(file, top, options):
        columns, body = _columns_of_header(file, first, options), top[1:]
        n_column, min_width = len(first.fields), max(first.n_filled, max(columns.positions) + 1)
    else:
        columns, body = Columns(_positions(options)), top
        n_column, min_width = _commonest([len(row.fields) for row in top]) if options.columns else 3, 3
        if all(row.n_filled > n_column for row in top):
            raise file.error(
                f"found {first.n_filled} columns and no known header: {first}. {_PASS_COLUMNS}", first.line
            )
    if len(set(columns.positions)) < 3 or max(columns.positions) >= n_column:
        raise file.error(f"columns={options.columns} must pick three different columns of {first}", first.line)

    widths = [len(row.fields) for row in body if len(row.fields) >= min_width and row.n_filled <= n_column]
    n_skipped_lines = first.last_line if columns.header else first.line - 1
    return Layout(columns, n_skipped_lines, n_column, _commonest(widths or [n_column]))


def doubtful_header(file: Entry, row: Row, reason: str) -> ValueError:
    header = True if row.line == 1 else row.line
    return file.error(
        f"{row} may be a header or a title: {reason}. If so, pass header={header}, and columns= unless the order is "
        "head, relation, tail. If it is a triple, pass header=False",
        row.line,
    )


def _starts_with_header(file: Entry, top: list[Row], options: Options) -> bool:
    if options.header is False:
        return False
    wanted = options.columns if options.names_columns else None
    header = next((row for row in top if find_by_name(row.fields, wanted)), None)
    if header is top[0]:
        return True
    if header is not None:
        raise file.error(
            f"this looks like the header, below a title or other rows: {header}. Pass header={header.line} to skip "
            "what is above it, or header=False if it is a triple",
            header.line,
        )
    if options.header or options.names_columns:
        return True
    if len(hinted_roles(top[0].fields)) >= 2:
        raise doubtful_header(file, top[0], "it reads like column names, but is no known header")
    return False


def _columns_of_header(file: Entry, header: Row, options: Options) -> Columns:
    if options.columns and not options.names_columns:
        return Columns(_positions(options), header.fields)
    positions = find_by_name(header.fields, options.columns)
    if positions:
        return Columns(positions, header.fields, by_name=True)
    if options.columns:
        raise file.error(f"the header {header} must have each of columns={options.columns} once", header.line)
    if header.n_filled != 3 or any(position != role for position, role in hinted_roles(header.fields).items()):
        raise file.error(f"the header {header} leaves the order of columns unclear. {_PASS_COLUMNS}", header.line)
    return Columns(_positions(options), header.fields)


def _positions(options: Options) -> tuple[int, ...]:
    return tuple(map(int, options.columns or range(3)))


def _commonest(widths: list[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def _too_few_fields(file: Entry, row: Row) -> ValueError:
    likely = [delimiter for delimiter in "\t,;| " if "".join(row.fields).count(delimiter) >= 2]
    advice = f"delimiter={likely[0]!r}" if likely else "delimiter="
    return file.error(
        f"expected 3 fields, found {len(row.fields)}: {row}. If another character separates them, pass {advice}",
        row.line,
    )
