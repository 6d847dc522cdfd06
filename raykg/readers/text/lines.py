"""The base class for formats with one self-contained record on each line, such as JSON Lines and N-Triples."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raykg.readers.interface import Skipped
from raykg.readers.messages import TO_SKIP, Blame, blaming, label_problem, shorten
from raykg.readers.rows import RowPiece
from raykg.readers.tables import first_bad_row, selected_table
from raykg.readers.text.blocks import TextBlock, TextSpan


@dataclass(frozen=True)
class LinePiece(RowPiece):
    """Parses a block at once, and if anything is wrong with it, a line at a time to find out where."""

    span: TextSpan

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        """The rows, and the number of literals left out. Raises ValueError if the block needs a closer look."""
        rows, n_literals = self._parse_line(data)
        return self._table(rows), n_literals

    @abstractmethod
    def _parse_line(self, line: bytes) -> tuple[Sequence[Sequence[Any]], int]:
        """The same for one line. Raises ValueError, with the reason, if the line is bad."""

    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        for block in self.span.blocks():
            try:
                table, n_literals = self._parse_block(block.data)
                is_clean = first_bad_row(table.select(list(self.selection.labels))) is None
            except ValueError:
                is_clean = False
            if not is_clean:
                table, _ = self._line_by_line(block, skipped)
            elif n_literals:
                skipped.literals[self.name] += n_literals
            yield table

    def _traced_rows(self) -> Iterator[tuple[pa.Table, Blame]]:
        return (self._line_by_line(block, Skipped()) for block in self.span.blocks())

    def _line_by_line(self, block: TextBlock, skipped: Skipped) -> tuple[pa.Table, Blame]:
        good: list[Sequence[Any]] = []
        numbers, roles = [], list(self.selection.labels)
        for number, line in enumerate(block.data.splitlines(), block.line):
            try:
                rows, n_literals = self._parse_line(line) if line.strip() else ([], 0)
                for row in rows:
                    if problem := next(filter(None, map(label_problem, roles, row)), None):
                        raise ValueError(problem)
            except ValueError as error:
                if not self.options.skip_bad_rows:
                    raise self.span.error(f"{error}: {shorten(line.decode())}. {TO_SKIP}", number) from None
                skipped.rows[self.name] += 1
                continue
            good += rows
            numbers += [number] * len(rows)
            if n_literals:
                skipped.literals[self.name] += n_literals
        return self._table(good), self.span.blame(numbers)

    def _table(self, rows: Sequence[Sequence[Any]]) -> pa.Table:
        columns = [[row[at] for row in rows] for at in range(len(self.selection.positions))]
        with blaming(self.name):
            return selected_table(self.selection, columns)
