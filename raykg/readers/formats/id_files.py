"""Text files of ids, with fields between spaces or tabs and perhaps a count on top: triples, and the ids' labels."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.files import Entry
from raykg.readers.ids import Limits, check_count, id_table, labels_by_id, limits
from raykg.readers.interface import ROLES, TO_SKIP, Ids, Piece, Skipped, blaming, shorten
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.tables import first_bad_row
from raykg.readers.text.blocks import TextBlock, TextSpan, with_line_feeds

# Up to 18 digits fit in an int64, from which an id that is too big can be reported as it was written.
_INTEGER = r"-?\d{1,18}"
_GAP = "[ \t]+"
_ID, _LABEL = f"(?P<id>{_INTEGER})", "(?P<label>.*[^ \t])"


def open_id_triples(
    file: Entry, options: FileOptions, ids: Ids, order: tuple[str, ...], has_count: bool
) -> list[Piece]:
    """The pieces of a file whose lines have three ids, with the roles in `order`, below a count if `has_count`."""
    whole = TextSpan(file, options.encoding)
    spans = [whole] if has_count else whole.split()  # Only a reader of all of a file can check its count.
    return [
        IdTriples(file.path, span.n_bytes, span, order, has_count, limits(ids), options.skip_bad_rows) for span in spans
    ]


@dataclass(frozen=True)
class IdTriples(Piece):
    """Lines of three integers, which have the roles in `order`."""

    span: TextSpan
    order: tuple[str, ...]
    has_count: bool
    limits: Limits
    skip_bad_rows: bool

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        n_row = -skipped.rows[self.name]
        for block in _blocks(self.span, self.has_count):
            table = self._read_clean(block.data) or self._read_any(block, skipped)
            n_row += len(table)
            yield table
        _check_count(self.span, self.has_count, n_row + skipped.rows[self.name])

    def _read_clean(self, data: bytes) -> pa.Table | None:
        """The triples of a block that has only good ids, with one space or tab between them. None for any other."""
        with contextlib.suppress(ValueError):
            if not data.translate(None, b"0123456789 \t\n"):
                table = csv.read_csv(
                    pa.BufferReader(data.replace(b"\t", b" ")),
                    csv.ReadOptions(column_names=self.order, block_size=len(data) + 1, use_threads=False),
                    csv.ParseOptions(delimiter=" "),
                    csv.ConvertOptions(column_types=dict.fromkeys(ROLES, pa.int32()), null_values=[]),
                ).select(ROLES)
                if len(table) and all(pc.max(ids).as_py() < end for ids, end in zip(table.columns, self.limits)):
                    return table
        return None

    def _read_any(self, block: TextBlock, skipped: Skipped) -> pa.Table:
        lines, numbers = _lines(block)
        good = pc.match_substring_regex(lines, f"^{_GAP.join([_INTEGER] * 3)}$")
        if good.false_count:
            if not self.skip_bad_rows:
                row = pc.index(good, False).as_py()
                expected = f"expected three integers ({', '.join(self.order)})"
                raise self.span.error(f"{expected}, found {shorten(lines[row].as_py())}. {TO_SKIP}", numbers[row])
            skipped.rows[self.name] += good.false_count
            lines, numbers = lines.filter(good), numbers[good.to_numpy(zero_copy_only=False)]
        ids = pc.ascii_split_whitespace(lines).flatten().cast(pa.int64()).to_numpy().reshape(-1, 3)
        return id_table([ids[:, self.order.index(role)] for role in ROLES], self.limits, self.span.blame(numbers))


@dataclass(frozen=True)
class IdMap:
    """A file whose lines each give an id its label, in the form of `pattern`. Calling it reads the labels by id."""

    span: TextSpan
    has_count: bool
    count: int
    pattern: str

    @classmethod
    def open(cls, file: Entry, options: FileOptions, label_first: bool) -> IdMap:
        """Takes the first form in which the top lines have different ids, starting with the layout's usual one."""
        span = TextSpan(file, options.encoding)
        top = [line.strip(" \t") for line in span.top_lines() if line.strip()]
        has_count = bool(top) and top[0].isdecimal()
        count = _declared_count(span) if has_count else sum(len(_lines(each)[0]) for each in _blocks(span, False))
        with blaming(file.path):
            check_count(count, "labels")
        lines = pa.array(top[has_count:], pa.large_string())

        def fit(pattern: str) -> tuple[bool, int]:
            """If no form gives good ids, reading will say what is wrong in the one that matches most lines."""
            ids = [int(fields["id"]) for fields in pc.extract_regex(lines, pattern).drop_null().to_pylist()]
            return len(set(ids)) == len(lines) and all(0 <= each < count for each in ids), len(ids)

        return cls(span, has_count, count, max(_patterns(label_first, options.delimiter), key=fit))

    def __call__(self) -> pa.LargeStringArray:
        blocks, line_numbers = zip(*map(_lines, _blocks(self.span, self.has_count)))
        lines, blame = pa.chunked_array(blocks), self.span.blame(np.concatenate(line_numbers))
        _check_count(self.span, self.has_count, len(lines))
        is_id_first = self.pattern.startswith(f"^{_ID}")
        if (row := pc.index(pc.match_substring_regex(lines, self.pattern), False).as_py()) >= 0:
            expected = "an id and then its label" if is_id_first else "a label and then its id"
            raise blame(f"expected {expected}, found {shorten(lines[row].as_py())}", row)
        if _GAP in self.pattern:  # Extracting takes a regular expression many times as long as matching.
            parts = pc.ascii_split_whitespace(lines, max_splits=1, reverse=not is_id_first)
            ids, labels = (pc.list_element(parts, int(at)) for at in (not is_id_first, is_id_first))
        else:
            fields = pc.extract_regex(lines, self.pattern)
            ids, labels = pc.struct_field(fields, "id"), pc.struct_field(fields, "label")
        if bad := first_bad_row(pa.table({"label": labels})):
            raise blame(bad[1], bad[0])
        return labels_by_id(ids.cast(pa.int64()).to_numpy(), labels, blame)


def ids_of(entities: IdMap | None, relations: IdMap | None) -> Ids:
    """The counts and labels that the two maps give, where they exist."""
    return Ids(entities.count if entities else None, relations.count if relations else None, entities, relations)


def _patterns(label_first: bool, delimiter: str | None) -> list[str]:
    """The forms that the lines of an id map may have, from the likeliest."""
    characters = ",|;" if delimiter in (None, WHITESPACE) else f"{delimiter},|;"
    gaps = [_GAP, *(f"[ \t]*\\x{ord(character):02x}[ \t]*" for character in characters)]
    orders = [(_LABEL, _ID), (_ID, _LABEL)] if label_first else [(_ID, _LABEL), (_LABEL, _ID)]
    with_more_fields = f"^(?P<label>[^\t]*[^ \t]) *\t{_ID}(?:\t.*)?$"  # Some temporal graphs add an entity's dates.
    return [*(f"^{gap.join(order)}$" for order, gap in itertools.product(orders, gaps)), with_more_fields]


def _declared_count(span: TextSpan) -> int:
    number, line = next(((n, line.strip()) for n, line in enumerate(span.top_lines(), 1) if line.strip()), (1, "0"))
    if not re.fullmatch("[0-9]{1,18}", line):
        raise span.error(f"expected the number of rows that follow, found {shorten(line)}", number)
    return int(line)


def _check_count(span: TextSpan, has_count: bool, n_found: int) -> None:
    if has_count and (declared := _declared_count(span)) != n_found:
        raise span.error(f"the count of rows is wrong: {declared} declared, {n_found} found", 1)


def _blocks(span: TextSpan, has_count: bool) -> Iterator[TextBlock]:
    """The blocks, with line feeds, and with a blank line in place of any count."""
    if has_count:
        _declared_count(span)
    for line, text in span.blocks():
        data = with_line_feeds(text)
        if has_count:
            data, n_removed = re.subn(rb"[0-9]+", b"", data, count=1)
            has_count = not n_removed
        yield TextBlock(line, data)


def _lines(block: TextBlock) -> tuple[pa.Array, NDArray[np.int64]]:
    """The lines that are not blank, without padding; and their numbers."""
    lines = pc.ascii_trim(pc.split_pattern(pa.array([block.data], pa.large_string()), "\n").flatten(), " \t")
    filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
    return lines.take(filled), block.line + filled
