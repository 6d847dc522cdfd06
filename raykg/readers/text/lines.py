"""The base class for formats with one self-contained record on each line, such as JSON Lines and N-Triples."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raykg.readers.interface import Skipped
from raykg.readers.messages import TO_SKIP, blaming, label_problem, shorten
from raykg.readers.options import Options
from raykg.readers.tables import first_bad_row, with_extra
from raykg.readers.text.blocks import TextBlock, TextPiece


@dataclass(frozen=True)
class LinePiece(TextPiece):
    """Parses a block at once, and if anything is wrong with it, a line at a time to find out where."""

    options: Options

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        """The rows, and the number of literals left out. Raises ValueError if the block needs a closer look."""
        rows, n_literals = self._parse_line(data)
        return self._table(rows), n_literals

    @abstractmethod
    def _parse_line(self, line: bytes) -> tuple[Sequence[Sequence[Any]], int]:
        """The same for one line. Raises ValueError, with the reason, if the line is bad."""

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for block in self.span.blocks():
            try:
                table, n_literals = self._parse_block(block.data)
                is_clean = first_bad_row(table.select(self.options.all_roles)) is None
            except ValueError:
                is_clean = False
            if not is_clean:
                table, n_literals = self._line_by_line(block, skipped)
            if n_literals:
                skipped.literals[self.name] += n_literals
            yield table

    def _line_by_line(self, block: TextBlock, skipped: Skipped) -> tuple[pa.Table, int]:
        good: list[Sequence[Any]] = []
        n_literals = 0
        for number, line in enumerate(block.data.splitlines(), block.line):
            try:
                rows, n_left_out = self._parse_line(line) if line.strip() else ([], 0)
                for row in rows:
                    if problem := next(filter(None, map(label_problem, self.options.all_roles, row)), None):
                        raise ValueError(problem)
            except ValueError as error:
                if not self.options.skip_bad_rows:
                    raise self.span.error(f"{error}: {shorten(line.decode())}. {TO_SKIP}", number) from None
                skipped.rows[self.name] += 1
            else:
                good += rows
                n_literals += n_left_out
        return self._table(good), n_literals

    def _table(self, rows: Sequence[Sequence[Any]]) -> pa.Table:
        roles, extra = self.options.all_roles, self.options.extra_columns
        columns = [[row[at] for row in rows] for at in range(len(roles) + len(extra))]
        table = pa.table([pa.array(column, pa.large_string()) for column in columns[: len(roles)]], roles)
        with blaming(self.name):
            return with_extra(table, extra, columns[len(roles) :])
