"""Reads TSV and CSV files as pieces, and checks their headers against each other and against the triples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Iterable, Sequence, Tuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.readers.files import Entry
from raykg.readers.interface import NODE_ROLES, ROLES, TO_SKIP, EmptyPiece, Piece, RowError, Skipped, label_problem
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.selection import RELATION_NAMES, hinted_roles, plain
from raykg.readers.tables import SEARCH_ROWS, RowPiece, has_labels, is_among, sample_of, top_tables
from raykg.readers.text.blocks import N_TOP_ROWS, TextBlock, TextSpan, count_lines
from raykg.readers.text.dialect import (
    PADDING,
    Dialect,
    ParsedRows,
    Row,
    RowFormat,
    choose_delimiter,
    doubt_about_header,
    find_row_format,
)

# Bad rows are a feature of a file, and no accident, if there are this many and this share of them.
_MANY_ROWS, _MANY_SHARE = 3, 0.05
_FEW_ROWS = 300  # Python looks at so many bad rows of a block. For more, `Dialect.rows` is faster.
_TEXT = pa.large_string()
_NO_TEXT = re.compile(r"[-+.,:\d eE]*|NA|NaN|-?Inf|TRUE|FALSE")


@dataclass(frozen=True)
class DelimitedPiece(RowPiece):
    """A span of a TSV or CSV file."""

    span: TextSpan
    dialect: Dialect
    row_format: RowFormat
    first_triple: Row | None = None
    """The first of the `top_triples`, if there are several."""

    def top_triples(self, top: Iterable[Row] | None = None) -> Iterator[Row]:
        """The good rows among the file's first few, which are read unless they are given as `top`."""
        rows = itertools.islice(self.dialect.top_rows(self.span) if top is None else top, N_TOP_ROWS)
        return (row for row in rows if row.line > self.row_format.n_skipped_lines and not self._problem(row))

    def read_with(self, others: Sequence[DelimitedPiece], is_long: bool) -> tuple[pa.Table, list[int]] | None:
        """Parses this file and `others` that are read alike, without marks, as a block of an input that `is_long`.

        Returns:
            Their rows, and how many each file has. None unless every line is one good row.
        """
        try:
            texts = [b"".join(block.data for block in file.blocks()).strip(b"\r\n") for file in (self, *others)]
        except ValueError:
            return None
        sizes = [count_lines(text) + 1 if text else 0 for text in texts]
        table = self._read_clean(TextBlock(1, b"\n".join([*texts, b""])), is_long, Skipped())
        return (self.unmarked(self._completed(table)), sizes) if table and len(table) == sum(sizes) else None

    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        for block in self.blocks():
            table = self._read_clean(block, self.span.is_long, skipped)
            yield self._read_any(block, skipped) if table is None else table

    def _traced_rows(self) -> Iterator[tuple[pa.Table, RowError]]:
        for rows in map(self.dialect.rows, self.blocks()):
            table, is_good = self._judge(rows)
            yield table.filter(is_good), self.span.blame(rows.lines[:-1][is_good])

    def blocks(self) -> Iterator[TextBlock]:
        """The blocks, without the header and what is above it."""
        for block in self.dialect.blocks(self.span, self.row_format.usual_width):
            n_above = 0 if self.span.start else self.row_format.n_skipped_lines + 1 - block.line
            if n_above <= 0:
                yield block
            elif data := b"".join(block.data.splitlines(keepends=True)[n_above:]):
                yield TextBlock(block.line + n_above, data)

    def _read_clean(self, block: TextBlock, is_long: bool, skipped: Skipped) -> pa.Table | None:
        """The triples of a block whose rows are good and of the usual width, but for a few to skip. Otherwise None."""
        bad: list[Row] = []

        def skips(line: str) -> bool:
            bad.append(row := Row(0, 0, tuple(each.strip(PADDING) for each in line.split(self.dialect.delimiter))))
            return bool(len(bad) <= _FEW_ROWS and any(row.fields) and self._problem(row))

        width, may_skip = self.row_format.usual_width, self.options.skip_bad_rows and not self.dialect.quoting
        try:
            columns = self.dialect.columns(block, width, is_long, skips if may_skip else None)
        except pa.ArrowInvalid:
            return None
        table, is_good = self._select(columns.__getitem__)
        is_too_wide = any(pc.max(pc.binary_length(field)).as_py() for field in columns[self.row_format.most_filled :])
        if is_too_wide or not is_good.all():
            return None
        if bad:
            skipped.rows[self.name] += len(bad)
        return table

    def _read_any(self, block: TextBlock, skipped: Skipped) -> pa.Table:
        rows = self.dialect.rows(block)
        table, is_good = self._judge(rows)
        bad = np.flatnonzero(~is_good & (rows.n_filled() > 0))
        if len(bad):
            if not self.options.skip_bad_rows:
                (row,) = rows.rows(bad[0], 1)
                advice = self._advice(row, table.filter(is_good))
                raise self.span.error(f"{self._problem(row)}: {row}. {advice}", row.line)
            skipped.rows[self.name] += len(bad)
        return table.filter(is_good)

    def _judge(self, rows: ParsedRows) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Every row's columns, and whether the row is good. `_problem` says the same in words."""
        table, is_good = self._select(rows.column)
        fits = (np.diff(rows.starts) >= self.row_format.least_width) & (rows.n_filled() <= self.row_format.most_filled)
        return table, is_good & fits

    def _select(self, column_at: Callable[[int], pa.Array]) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Every row's columns, and whether its labels are all there and are not the header again."""
        labels, header = self.selection.labels, self.row_format.header
        table = pa.table({role: column_at(at) for role, at in labels.items()})
        is_good = has_labels(table)
        if header:
            is_header = is_good.copy()
            for role, at in labels.items():
                if is_header.any():
                    is_header &= pc.equal(table[role], pa.scalar(header[at], _TEXT)).to_numpy()
            is_good &= ~is_header
        for name, at in self.selection.positions.items():
            if name not in labels:
                is_empty = pc.equal(pc.binary_length(column := column_at(at)), 0)
                column = pc.if_else(is_empty, pa.scalar(None, _TEXT), column) if is_empty.true_count else column
                table = table.append_column(name, column)
        return table, is_good

    def _problem(self, row: Row) -> str | None:
        """Why a row is no triple, if it is not."""
        labels, form = self.selection.labels, self.row_format
        if len(row.fields) < form.least_width:
            return f"expected {form.least_width} fields, found {len(row.fields)}"
        if row.n_filled > form.most_filled:
            return f"expected {form.most_filled} fields, found {row.n_filled}"
        if form.header and all(row.fields[at] == form.header[at] for at in labels.values()):
            return "the header is repeated"
        return next(filter(None, (label_problem(role, row.fields[at]) for role, at in labels.items())), None)

    def _count_rows(self) -> tuple[int, int]:
        """The number of bad rows among the first few million, and the number of those."""
        n_bad = n_row = 0
        # The error about the first bad row comes before any about the text further down.
        with contextlib.suppress(ValueError):
            for rows in map(self.dialect.rows, self.blocks()):
                is_filled = rows.n_filled() > 0
                n_bad, n_row = n_bad + int((is_filled & ~self._judge(rows)[1]).sum()), n_row + int(is_filled.sum())
                if n_row >= SEARCH_ROWS:
                    break
        return n_bad, n_row

    def _is_shifted(self, row: Row, good: pa.Table) -> bool:
        """Whether a row has one of the `good` rows' relations only further to the right than they have."""
        at = self.selection.labels.get("relation")
        if at is None:
            return False
        is_known = pc.is_in(pa.array(row.fields[at:], pa.large_string()), good["relation"].combine_chunks()).to_pylist()
        return any(is_known) and not is_known[0]

    def _advice(self, row: Row, good: pa.Table) -> str:
        """What to do about the first bad row, given the `good` ones around it. No advice may lead to a wrong graph."""
        fits = self.row_format.least_width <= len(row.fields) and row.n_filled <= self.row_format.most_filled
        has_triple = all(at < len(row.fields) and row.fields[at] for at in self.selection.labels.values())
        has_quotes = not self.dialect.quoting and any(field.startswith('"') for field in row.fields)
        is_shifted = not fits and self._is_shifted(row, good)
        is_ragged = has_triple and not (fits or has_quotes or is_shifted)
        n_bad, n_row = self._count_rows()
        is_common = n_bad >= max(_MANY_ROWS, _MANY_SHARE * n_row)
        advice = {
            f"{n_bad:,} of {n_row:,} rows are bad": is_common,
            "If it is a title above a header, pass the header's line as header=": row.line == 1 and not self.span.start,
            "If quotes enclose its fields, pass format='csv'": has_quotes,
            "Its fields seem shifted, by a row number or a delimiter inside a label": is_shifted and not has_quotes,
            f"If columns {self.selection.order} are whole labels and the rest is optional, pass ragged=True": is_ragged,
            "Check the columns before you leave out so many with skip_bad_rows=True": is_common and not is_ragged,
            TO_SKIP: not is_common,
        }
        return ". ".join(sentence for sentence, applies in advice.items() if applies)


def open_delimited(file: Entry, options: FileOptions, delimiters: str = "\t", quoting: bool = False) -> list[Piece]:
    """The pieces of a file, which is TSV by default. The top rows decide among several `delimiters`."""
    whole = TextSpan(file, options.encoding)
    delimiter = options.delimiter or choose_delimiter(whole, delimiters, len(options.roles))
    if delimiter == WHITESPACE and quoting:
        raise file.error("delimiter='whitespace' allows no quoting. If there is none, pass format='tsv' too")
    dialect = Dialect(" ", False, in_runs=True) if delimiter == WHITESPACE else Dialect(delimiter, quoting)
    top = _top_rows(whole, dialect, options.header)
    if not top:
        return [EmptyPiece(file.path)]
    # `format` is the triples' option, so a node table has no other way to say that it has quotes.
    deciding = top[:1] if options.roles == NODE_ROLES else top
    if not quoting and options.format != "tsv" and all(map(_is_quoted, deciding)):
        return open_delimited(file, options, delimiters, quoting=True)
    selection, row_format = find_row_format(file, top, options)
    # A line end may be inside quotes, so only a reader that starts at the top knows where a quoted file's rows end.
    spans = [whole] if quoting else whole.split(row_format.n_skipped_lines)
    first, *rest = (
        DelimitedPiece(file.path, each.n_bytes, options, selection, each, dialect, row_format) for each in spans
    )
    triples = list(itertools.islice(first.top_triples(top), 2))
    return [replace(first, first_triple=triples[0]) if len(triples) > 1 else first, *rest]


def open_csv(file: Entry, options: FileOptions) -> list[Piece]:
    """The pieces of a file with standard quoting, and a comma, a semicolon or a tab between its fields."""
    return open_delimited(file, options, delimiters=",;\t", quoting=True)


def _top_rows(span: TextSpan, dialect: Dialect, header: bool | int | None) -> list[Row]:
    rows = itertools.dropwhile(lambda row: row.line < (header or 1), dialect.top_rows(span))
    top = list(itertools.islice(rows, N_TOP_ROWS))
    if header and header is not True and top and top[0].line != header:
        raise span.error(f"header={header}, but no row starts on this line", header)
    if header and not top and any(dialect.top_rows(span)):
        raise span.file.error(f"header={header}, but the rows end before that line")
    return top


def _is_quoted(row: Row) -> bool:
    """Whether all of a row's text is in quotes. R, and Python's csv on request, leave numbers and dates without."""
    texts = [field for field in row.fields if not _NO_TEXT.fullmatch(field)]
    return len(texts) >= 2 and all(len(field) > 1 and field[0] == field[-1] == '"' for field in texts)


Triple = Tuple[str, ...]  # In an edge list, it has just two labels.

_ROWS_TO_BE_SURE = 10
_UNLIKELY = 0.02
_IDENTIFIER = re.compile(r"[/\d]")
_CAPITAL = re.compile("[A-Z]")
_NUMBERED_NAME = re.compile(r"(.{3,}?)(?:[ _]?1|[ _]a)\t\1(?:[ _]?2|[ _]b)", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()-]+")


def check_headers(pieces: Iterable[Piece], options: FileOptions) -> None:
    """Refuses files whose headers disagree, and a first row that may be an unknown header."""
    delimited = [piece for piece in pieces if isinstance(piece, DelimitedPiece)]
    files = [piece for piece in delimited if piece.span.start == 0]
    _check_agreement(files)
    if options.header is None and not all(file.row_format.header for file in files):
        _check_first_rows(files, delimited)


def _check_agreement(files: Sequence[DelimitedPiece]) -> None:
    """Refuses a file whose columns were taken by position when another file's header casts doubt on that."""
    headed = {(file.row_format.header, file.selection.order): file.name for file in files if file.row_format.header}
    for file in files:
        for (header, order), other in () if file.selection.by_name else headed.items():
            if file.row_format.header and file.row_format.header != header:
                raise file.span.file.error(
                    f"its header would be {file.row_format.header}, but that of {other!r} is {header}. "
                    "With header= set, every file needs the same header"
                )
            if file.selection.order != order:
                raise file.span.file.error(
                    f"it has no header, and {other!r} has the columns {header}, so its order is unclear. "
                    f"Add a header, or pass columns={order} if the order is the same"
                )


def _check_first_rows(files: Sequence[DelimitedPiece], pieces: Sequence[DelimitedPiece]) -> None:
    """Refuses a first row that has so little in common with the triples that it may be a header."""

    def triple(file: DelimitedPiece, row: Row) -> Triple:
        return tuple(row.fields[at] for at in file.selection.order)

    @functools.lru_cache(maxsize=None)
    def top(number: int) -> list[Triple]:
        return [triple(files[number], row) for row in files[number].top_triples()]

    def sample() -> Iterator[Triple]:
        """The top triples of all the files. The first file's mostly settle it, so the others are read on demand."""
        return itertools.chain.from_iterable(map(top, range(len(files))))

    n_files_started = Counter(
        triple(file, row) for file in files if (row := file.first_triple or next(file.top_triples(), None))
    )
    for file in files:
        if file.row_format.header or (row := file.first_triple) is None:
            continue
        first = triple(file, row)
        if file.dialect.quoting and first in (("0", "1", "2"), ("0", "1")):
            reason: str | None = "pandas writes it for unnamed columns"
        else:
            reason = _why_header(first, sample, pieces, file is files[0], is_repeated=n_files_started[first] > 1)
        if reason:
            raise file.span.error(doubt_about_header(row, reason), row.line)


def _why_header(
    first: Triple,
    sample: Callable[[], Iterable[Triple]],
    pieces: Sequence[DelimitedPiece],
    is_first_file: bool,
    is_repeated: bool,
) -> str | None:
    """Why `first` may be a header, if it may. It takes more than that no other row has its labels."""
    # Rows with only these labels are no evidence: they may be the same header, further down or in another file.
    is_same, pattern = set(first).issuperset, _pattern(first)
    names_relation = len(first) == 3 and plain(first[1]) in RELATION_NAMES and first[1] != "rel"
    reads_like_names = all(map(_COLUMN_NAME.fullmatch, first))
    names_ends = reads_like_names and {"head", "tail"} <= set(hinted_roles(first).values())
    others, shares_relation = [], False
    for other in itertools.filterfalse(is_same, sample()):
        its = _pattern(other)
        # A row is a triple if its head and its tail look like another's.
        looks_alike = (its[0], its[-1]) == (pattern[0], pattern[-1])
        # So it is if another has its relation. In an edge list, the head stands in for that.
        shares_relation = shares_relation or other[-2] == first[-2]
        if (looks_alike and not names_relation) or (shares_relation and not names_ends):
            return None
        others.append(other)
    if not others:
        return None
    if shares_relation:
        is_alone = not {first[0], first[-1]} <= _shared_labels(first, pieces, to_the_end=True).keys()
        return "it reads like column names" if is_alone else None

    shared = _shared_labels(first, pieces)
    if "relation" in shared.get(first[1], ()):
        return None
    if reads_like_names and names_relation:
        return f"no other row has the relation {first[1]!r}"
    if reads_like_names and all(triple[0].isdecimal() and triple[-1].isdecimal() for triple in others):
        return "it has words where the other rows have numbers"
    if reads_like_names and is_repeated and not shared:
        return "another file starts with it too, and no other row has any of its labels"
    if reads_like_names and len(shared) <= 1 and _names_ends(first):
        return "it reads like column names, and no other row has its relation"
    # A later file may well start with a triple that train knows nothing of.
    if not is_first_file or len(others) < _ROWS_TO_BE_SURE or len(shared) > int(reads_like_names and len(first) == 3):
        return None
    ends = [label for triple in others for label in (triple[0], triple[-1])]
    for feature, sign in (("digits or slashes", _IDENTIFIER), ("capitals", _CAPITAL)):
        if all(map(sign.search, ends)) and not sign.search(first[0] + first[-1]):
            return f"no other row has its relation, and all their entities have {feature}"
    if not all(map(_IDENTIFIER.search, first)) and _chance_of_new_labels(pieces[0], bool(shared)) < _UNLIKELY:
        return "its labels are new, while the other rows use theirs again and again"
    return None


def _names_ends(first: Triple) -> bool:
    """Whether it starts with a word such as `source`, ends with one such as `target`, or has `gene1` and `gene2`."""
    hints = hinted_roles([first[0], first[-1]])
    return (
        hints.get(0) == "head" or hints.get(1) == "tail" or bool(_NUMBERED_NAME.fullmatch(f"{first[0]}\t{first[-1]}"))
    )


def _pattern(triple: Triple) -> list[str]:
    """The labels with every number replaced by 0, so that `Q1 P31 Q5` and `Q42 P19 Q350` are equal."""
    return [re.sub(r"\d+", "0", label) for label in triple]


def _shared_labels(first: Triple, pieces: Sequence[DelimitedPiece], to_the_end: bool = False) -> dict[str, set[str]]:
    """The labels of `first` that other rows have, each with its roles there. It may stop once the relation is one."""
    shared: dict[str, set[str]] = {}
    for table in top_tables(pieces):
        n_shared = np.sum([np.asarray(is_among(table[role], first)) for role in ROLES], axis=0)
        rows = table.filter((n_shared > 0) & (n_shared < len(first)))
        for role, label in itertools.product(ROLES, first):
            if np.any(is_among(rows[role], [label])):
                shared.setdefault(label, set()).add(role)
        if not to_the_end and ("relation" in shared.get(first[1], ()) or (shared and len(first) == 2)):
            break
    return shared


def _chance_of_new_labels(piece: DelimitedPiece, but_one: bool) -> float:
    """How likely a triple is to have a relation and two entities, or `but_one`, that no other row has.

    The share of labels that occur just once estimates the chance that the next one is new.
    """
    sample = sample_of(piece)
    if sample is None:
        return 1.0

    def chance(*roles: str) -> float:
        labels = pa.chunked_array([chunk for role in roles for chunk in sample[role].chunks])
        return int(np.count_nonzero(pc.value_counts(labels).field("counts").to_numpy() == 1)) / len(labels)

    relation, entity = chance("relation") if "relation" in piece.selection.positions else 1.0, chance("head", "tail")
    return relation * (min(2 * entity, 1.0) if but_one else entity**2)
