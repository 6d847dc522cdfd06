"""Text files of ids, with fields between spaces or tabs and perhaps a count on top: triples, and the ids' labels."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.readers.files import Entry
from raykg.readers.ids import Limits, check_count, id_table, labels_by_id, limits
from raykg.readers.interface import ROLES, TO_SKIP, Ids, Piece, Skipped, blaming, shorten
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.tables import first_bad_row
from raykg.readers.text.blocks import TextSpan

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
        for lines, numbers in _lines(self.span, self.has_count):
            good = pc.match_substring_regex(lines, f"^{_GAP.join([_INTEGER] * 3)}$")
            if good.false_count:
                if not self.skip_bad_rows:
                    row = pc.index(good, False).as_py()
                    expected = f"expected three integers ({', '.join(self.order)})"
                    raise self.span.error(f"{expected}, found {shorten(lines[row].as_py())}. {TO_SKIP}", numbers[row])
                skipped.rows[self.name] += good.false_count
                lines, numbers = lines.filter(good), numbers[good.to_numpy(zero_copy_only=False)]
            ids = pc.ascii_split_whitespace(lines).flatten().cast(pa.int64()).to_numpy().reshape(-1, 3)
            yield id_table([ids[:, self.order.index(role)] for role in ROLES], self.limits, self.span.blame(numbers))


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
        count = _declared_count(span) if has_count else sum(len(lines) for lines, _ in _lines(span, has_count=False))
        with blaming(file.path):
            check_count(count, "labels")
        lines = pa.array(top[has_count:], pa.large_string())

        def fit(pattern: str) -> tuple[bool, int]:
            """If no form gives good ids, reading will say what is wrong in the one that matches most lines."""
            ids = [int(fields["id"]) for fields in pc.extract_regex(lines, pattern).drop_null().to_pylist()]
            return len(set(ids)) == len(lines) and all(0 <= each < count for each in ids), len(ids)

        return cls(span, has_count, count, max(_patterns(label_first, options.delimiter), key=fit))

    def __call__(self) -> pa.LargeStringArray:
        blocks, line_numbers = zip(*_lines(self.span, self.has_count))
        lines, blame = pa.chunked_array(blocks), self.span.blame(np.concatenate(line_numbers))
        fields = pc.extract_regex(lines, self.pattern)
        if fields.null_count:
            row = pc.index(fields.is_null(), True).as_py()
            expected = "an id and then its label" if self.pattern.startswith(f"^{_ID}") else "a label and then its id"
            raise blame(f"expected {expected}, found {shorten(lines[row].as_py())}", row)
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


def _lines(span: TextSpan, has_count: bool) -> Iterator[tuple[pa.Array, NDArray[np.int64]]]:
    """For each block, the lines that are neither blank nor the count, without padding; and their numbers."""
    declared = _declared_count(span) if has_count else None
    n_found, n_to_drop = 0, int(has_count)
    for block in span.blocks():
        data = block.data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = pc.ascii_trim(pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten(), " \t")
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        filled, n_to_drop = filled[n_to_drop:], max(n_to_drop - len(filled), 0)
        n_found += len(filled)
        yield lines.take(filled), block.line + filled
    if declared is not None and declared != n_found:
        raise span.error(f"the count of rows is wrong: {declared} declared, {n_found} found", 1)
