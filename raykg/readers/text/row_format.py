"""Works out from the top rows of delimited text where its triples are. What is ambiguous is refused, not guessed."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import dataclass

from raykg.readers.column_names import are_declared, hinted_roles, numbered
from raykg.readers.files import Entry
from raykg.readers.interface import NODE_ROLES, ROLES
from raykg.readers.marks import SIGNS, are_row_numbers, with_unread_marks
from raykg.readers.messages import blaming
from raykg.readers.options import Options
from raykg.readers.selection import Selection, roles_by_name, select
from raykg.readers.splits import SPLITS
from raykg.readers.text.dialect import Row, likely_delimiter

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


def find_row_format(file: Entry, top: list[Row], options: Options) -> tuple[Selection, RowFormat]:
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


def _starts_with_header(file: Entry, top: list[Row], options: Options) -> bool:
    if options.header is False:
        return False
    header = next((row for row in top if roles_by_name(row.fields, options)), None)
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
    is_triple = any(row[1:2] == first[1:2] and row != first for row in rest) if rest else max(map(len, first)) == 1
    return len(hinted_roles(first)) >= 2 and not is_triple


def _number_of_columns(file: Entry, top: list[Row], options: Options) -> int:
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
    return ". Or to keep the fourth beside the usual three, name it, as in extra={'time': 3}"


def _starts_with_row_names(rows: list[Row]) -> bool:
    """Whether the first column has rising numbers, as row numbers do even after some rows were filtered out."""
    first = _column(rows, 0)
    return len(first) > 1 and all(map(str.isdecimal, first)) and first == sorted(set(first), key=lambda n: (len(n), n))


def _column(rows: list[Row], at: int) -> list[str]:
    return [field for row in rows for field in row.fields[at : at + 1]]


def _commonest(widths: list[int]) -> int:
    return Counter(widths).most_common(1)[0][0]
