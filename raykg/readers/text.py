"""Delimited text, a row at a time and with line numbers, which pyarrow's parser does not keep.

This is slow, so it only looks at the top of a file, and for the line to blame after a failure.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raykg.readers.files import Entry

PADDING = " \t"
N_TOP_ROWS = 100

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_QUOTED = re.compile('"[^"]*"')
_EXCEL_DELIMITER = re.compile(r'"?sep=([\t -~])"?[,;\s]*')


class Row(NamedTuple):
    """A row's first and last physical line, counted from 1, and its fields without padding."""

    line: int
    last_line: int
    fields: tuple[str, ...]

    @property
    def n_filled(self) -> int:
        """The number of fields, without those that trailing separators add."""
        return max(position + 1 for position, field in enumerate(self.fields) if field)

    def __str__(self) -> str:
        text = repr(list(self.fields))
        return text if len(text) <= 200 else f"{text[:200]}..."


@dataclass(frozen=True)
class Text:
    file: Entry
    encoding: str
    delimiter: str
    quoting: bool

    def rows(self) -> Iterator[Row]:
        """The rows that are not blank. Refuses broken quoting, which pyarrow would read past."""
        reader = csv.reader(
            _lines(self.file, self.encoding),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            strict=True,
        )
        line = 1
        try:
            for fields in reader:
                if self.quoting and any(field.startswith(' "') for field in fields):
                    raise csv.Error("a space comes before an opening quote")
                row = Row(line, reader.line_num, tuple(field.strip(PADDING) for field in fields))
                if any(row.fields) and not (line == 1 and _EXCEL_DELIMITER.fullmatch(self.delimiter.join(fields))):
                    yield row
                line = reader.line_num + 1
        except csv.Error as error:
            if not self.quoting:
                raise self.file.error(str(error), line) from None
            raise self.file.error(
                f"a quote is unclosed or misplaced ({error}). Mend it, or if quotes are part of the labels, "
                f"pass format='tsv', delimiter={self.delimiter!r}",
                line,
            ) from None


def choose_delimiter(file: Entry, encoding: str, candidates: str) -> str:
    """The delimiter that Excel declared, or else the candidate that splits most of the top rows into triples."""
    top = list(itertools.islice(_lines(file, encoding), N_TOP_ROWS))
    if top and (declared := _EXCEL_DELIMITER.fullmatch(top[0])):
        return declared[1]
    unquoted = [line for line in _QUOTED.sub("_", "".join(top)).split("\n") if line.strip(f"{candidates} \r")]
    votes = {candidate: sum(line.count(candidate) >= 2 for line in unquoted) for candidate in candidates}
    best, *tied = (candidate for candidate in candidates if votes[candidate] == max(votes.values()))
    if tied and votes[best]:
        raise file.error(f"both {best!r} and {tied[0]!r} could separate its fields. Say which with delimiter=")
    return best


def _lines(file: Entry, encoding: str) -> Iterator[str]:
    problem = f"this is not {encoding} text. Pass the file's own encoding, such as encoding='utf-16' or 'latin-1'"
    with io.TextIOWrapper(file.open(), encoding, errors="surrogateescape", newline="") as stream:
        try:
            for number, line in enumerate(stream, 1):
                if _UNDECODED.search(line):
                    raise file.error(problem, number)
                yield line.lstrip("\ufeff") if number == 1 else line
        except UnicodeError:
            raise file.error(problem) from None
