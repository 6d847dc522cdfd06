"""What all pieces of tables share, whatever their format: constant columns, id spaces and the marks on their rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.column_names import id_space
from raykg.readers.interface import ROLES, Piece, Skipped
from raykg.readers.messages import Blame, content_error, shorten
from raykg.readers.options import Options
from raykg.readers.selection import EDGE_LABEL, MARKS, NEGATED, TRUTH, Selection

SAMPLE_ROWS, SEARCH_ROWS = 20_000, 4_000_000
YES, NO = ("1", "+1", "1.0", "true", "yes"), ("-1", "-1.0", "0", "0.0", "false", "no")


@dataclass(frozen=True, eq=False)
class RowPiece(Piece):
    """A piece of a table, from which it reads the columns in `selection`."""

    options: Options
    selection: Selection

    @abstractmethod
    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        """The good rows, with the columns in `selection.positions`."""

    @abstractmethod
    def _traced_rows(self) -> Iterator[tuple[pa.Table, Blame]]:
        """The same, perhaps slowly and with bad rows too, and with a way to name each row in an error."""

    def marked(self, skipped: Skipped) -> Iterator[pa.Table]:
        """The rows that are not marked false, with every column of the selection. Marks are in lower case."""
        for table in map(self._completed, self._rows(skipped)):
            n_row = len(table)
            if TRUTH in self.selection:
                if len(unclear := table[TRUTH].filter(pc.invert(is_among(table[TRUTH], YES + NO)))):
                    value = unclear[0].as_py()
                    raise self.error_about(TRUTH, value, f"truth_column must hold 1, -1 or 0, not {shorten(value)}")
                table = table.filter(is_among(table[TRUTH], YES))
            if NEGATED in self.selection:
                table = table.filter(pc.invert(is_among(table[NEGATED], YES)))
            if len(table) < n_row:
                skipped.false_triples[self.name] += n_row - len(table)
            yield table

    def has_rows(self) -> bool:
        """Whether there is a good row, be it true or false."""
        return any(map(len, self._rows(Skipped())))

    def unmarked(self, table: pa.Table) -> pa.Table:
        """The columns of a batch."""
        return table.select(self.options.all_roles + self.options.extra_columns)

    def error_about(self, column: str, value: str, problem: str) -> ValueError:
        """The error for the first row that has `value` in `column`. It reads the piece again to find that row."""
        for table, blame in self._traced_rows():
            if (row := pc.index(self._completed(table)[column], value).as_py()) >= 0:
                return blame(problem, row)
        return content_error(self.name, problem)

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        return map(self.unmarked, self.marked(skipped))

    def _completed(self, table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns))
        for name, value in self.selection.fixed.items():
            kind = pa.int32() if isinstance(value, int) else pa.large_string()
            columns[name] = pa.repeat(pa.scalar(value, kind), len(table))
        for name, at in self.selection.labels.items():
            if space := id_space(self.selection.names[at]):
                columns[name] = pc.utf8_replace_slice(columns[name], 0, 0, f"{space}:")
        for mark in columns.keys() & MARKS:
            columns[mark] = pc.ascii_lower(pc.ascii_trim_whitespace(columns[mark])).fill_null("")
        return pa.table(columns)


def is_among(column: pa.ChunkedArray, values: Sequence[str]) -> pa.ChunkedArray:
    """For each row of a column of text, whether it is one of `values`."""
    return pc.is_in(column, pa.array(values, pa.large_string()))


def row_pieces(pieces: Sequence[Piece]) -> list[RowPiece]:
    """Those of the pieces that are parts of tables."""
    return [piece for piece in pieces if isinstance(piece, RowPiece)]


def check_agreement(name: str, pieces: Sequence[Piece], options: Options) -> None:
    """Refuses edge lists among triples, and a `truth_column` that none of the pieces of the input `name` has."""
    examples = {piece.selection.fixed.get("relation") in (EDGE_LABEL, 0): piece.name for piece in row_pieces(pieces)}
    if len(examples) > 1:
        raise content_error(examples[True], f"found just two columns, but {examples[False]!r} has triples")
    if options.truth_column is not None and not any(TRUTH in piece.selection for piece in row_pieces(pieces)):
        raise content_error(name, f"no file has truth_column={options.truth_column!r}")


def top_tables(pieces: Sequence[RowPiece], n_row: int = SEARCH_ROWS) -> Iterator[pa.Table]:
    """The good rows of `pieces` with their marks, until there have been `n_row`."""
    for piece in pieces:
        for table in replace(piece, options=replace(piece.options, skip_bad_rows=True)).marked(Skipped()):
            yield table
            n_row -= len(table)
            if n_row <= 0:
                return


def sample_of(piece: RowPiece, n_row: int = SAMPLE_ROWS) -> pa.Table | None:
    """Up to `n_row` good triples from the top of a piece. None if it has no good row."""
    tables = [table.select(ROLES) for table in top_tables([piece], n_row)]
    return pa.concat_tables(tables)[:n_row] if any(map(len, tables)) else None
