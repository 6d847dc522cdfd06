"""Works out from the top rows of delimited text where its triples are. What is ambiguous is refused, not guessed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from raykg.readers.columns import by_position, find_by_name, has_usual_order, hinted_roles, with_further_columns
from raykg.readers.files import Entry
from raykg.readers.interface import NODE_ROLES, ROLES
from raykg.readers.messages import blaming, label_problem
from raykg.readers.options import Options
from raykg.readers.text.dialect import Row


@dataclass(frozen=True)
class RowFormat:
    """Which field of a file's rows holds each of the `roles`, and how wide the rows are.

    `extra` has the name in a batch and the position of each extra column.
    After `n_skipped_lines`, most rows have `width` fields. Those from `n_column` on are only trailing separators.
    """

    roles: tuple[str, ...]
    positions: tuple[int, ...]
    extra: tuple[tuple[str, int], ...]
    header: tuple[str, ...] | None
    by_name: bool
    n_skipped_lines: int
    n_column: int
    width: int

    @property
    def least_width(self) -> int:
        return min(self.width, self.n_column)

    def problem(self, row: Row) -> str | None:
        """Why a row is no triple, if it is not."""
        if len(row.fields) < self.least_width:
            return f"expected {self.least_width} fields, found {len(row.fields)}"
        if row.n_filled > self.n_column:
            return f"expected {self.n_column} fields, found {row.n_filled}"
        if self.header and all(row.fields[position] == self.header[position] for position in self.positions):
            return "the header is repeated"
        return next(filter(None, map(label_problem, self.roles, self.labels(row))), None)

    def labels(self, row: Row) -> tuple[str, ...]:
        return tuple(row.fields[position] for position in self.positions)


def find_row_format(file: Entry, top: list[Row], options: Options) -> RowFormat:
    """`top` starts at the header's line if the options give one."""
    if options.roles == NODE_ROLES:
        # `header` is the triples' option. Skipping a title is safe here: an entity that it hid would have no type.
        top = top[next((at for at, row in enumerate(top) if find_by_name(row.fields, options)), 0) :]
    first, n_role = top[0], len(options.roles)
    if all(len(row.fields) < n_role for row in top):
        raise _too_few_fields(file, first, n_role)
    if _starts_with_header(file, top, options):
        positions, by_name = _columns_of_header(file, first, options)
        header, names, body, n_skipped_lines = first.fields, first.fields, top[1:], first.last_line
    else:
        may_be_wider = options.columns or options.type_columns or options.extra
        n_column = _commonest([len(row.fields) for row in top]) if may_be_wider else n_role
        if all(row.n_filled > n_column for row in top):
            problem = f"found {first.n_filled} columns and no known header: {first}. {options.pass_columns}"
            raise file.error(problem, first.line)
        positions, by_name = by_position(options), False
        header, names, body, n_skipped_lines = None, tuple(map(str, range(n_column))), top, first.line - 1
    with blaming(file.path, first.line):
        positions = with_further_columns(positions, names, options)

    min_width = max(max(positions) + 1, first.n_filled if header else 0)
    widths = [len(row.fields) for row in body if len(row.fields) >= min_width and row.n_filled <= len(names)]
    width = _commonest(widths or [len(names)])
    n_label = len(options.all_roles)
    extra = tuple(zip(options.extra_columns, positions[n_label:]))
    return RowFormat(options.all_roles, positions[:n_label], extra, header, by_name, n_skipped_lines, len(names), width)


def doubt_about_header(row: Row, reason: str) -> str:
    return (
        f"{row} may be a header or a title: {reason}. If so, pass header={True if row.line == 1 else row.line}, and "
        "columns= unless the order is head, relation, tail. If it is a triple, pass header=False"
    )


def _starts_with_header(file: Entry, top: list[Row], options: Options) -> bool:
    if options.header is False:
        return False
    header = next((row for row in top if find_by_name(row.fields, options)), None)
    if header is top[0]:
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
    is_triple = any(row[1:2] == first[1:2] and row != first for row in rest) if rest else max(map(len, first)) == 1
    return len(hinted_roles(first)) >= 2 and not is_triple


def _columns_of_header(file: Entry, header: Row, options: Options) -> tuple[tuple[int, ...], bool]:
    """The positions, and whether the header's names gave them."""
    if options.columns and not options.names_columns:
        return by_position(options), False
    if positions := find_by_name(header.fields, options):
        return positions, True
    if options.columns:
        given = f"{options.columns_keyword}={options.columns}"
        raise file.error(f"the header {header} must have each of {given} once", header.line)
    is_accounted_for = options.implies_order or header.n_filled <= 3 + len(options.extra_by_name)
    if header.n_filled < 3 or not is_accounted_for or not has_usual_order(header.fields):
        problem = f"the header {header} leaves the order of columns unclear. {options.pass_columns}"
        raise file.error(problem, header.line)
    return by_position(options), False


def _commonest(widths: list[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def _too_few_fields(file: Entry, row: Row, n_role: int) -> ValueError:
    likely = [delimiter for delimiter in "\t,;| " if "".join(row.fields).count(delimiter) >= n_role - 1]
    advice = f"delimiter={likely[0]!r}" if likely else "delimiter="
    return file.error(
        f"expected {n_role} fields, found {len(row.fields)}: {row}. If another character separates them, pass {advice}",
        row.line,
    )
