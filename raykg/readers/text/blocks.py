"""Cuts text files into blocks of whole lines, and reads formats that have one record on each line."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raykg.readers import interface
from raykg.readers.files import Entry
from raykg.readers.interface import TO_SKIP, RowError, Skipped, blaming, label_problem, shorten
from raykg.readers.tables import RowPiece, first_bad_row, selected_table

BLOCK_CHARS = 1 << 20  # Each block is gone over several times, so it should fit in the processor's cache.
MAX_LINE_BYTES = 16 << 20
N_TOP_ROWS, TOP_CHARS = 100, 1 << 12
LONG_BYTES = 8 << 20  # From this size on, a file is worth loading Numba for.

_FIRST_BLOCK_CHARS = 1 << 16
_BOMS = re.compile(b"(?:%s)*" % codecs.BOM_UTF8)
_LINE_END = re.compile(rb"\r?\n|\r(?=[^\n])")
_PROBE_BYTES = 1 << 16
# In these encodings, a byte that looks like a line end is one, so reading can start after any.
_SPLITTABLE = ("utf-8", "utf-8-sig", "ascii", "iso8859-1", "cp1252")


def count_lines(data: bytes) -> int:
    """The number of line ends, of any of the three kinds."""
    text = np.frombuffer(data, np.uint8)
    is_end = text == ord("\n")
    if b"\r" in data:
        is_end |= (text == ord("\r")) & ~np.append(is_end[1:], False)
    return int(np.count_nonzero(is_end))


def with_line_feeds(data: bytes) -> bytes:
    """The same lines, each of which ends in a line feed alone."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def whole_lines(data: bytes) -> int:
    """The length of `data` up to its last line end."""
    after_feed = data.rfind(b"\n") + 1
    return max(after_feed, data.rfind(b"\r", after_feed) + 1)


class TextBlock(NamedTuple):
    """Whole lines as UTF-8, the last with its line end. The first is line `line` of the span, counted from 1."""

    line: int
    data: bytes
    columns: list[pa.Array] | None = None
    """Its fields, if finding where it ends has taken parsing it."""


@dataclass(frozen=True)
class TextSpan:
    """The bytes of a text file from `start` to below `stop`, both at the start of a line; by default, all of them."""

    file: Entry
    encoding: str
    start: int = 0
    stop: int | None = None

    @property
    def n_bytes(self) -> int:
        """The span's size as it is stored."""
        return (self.file.size if self.stop is None else self.stop) - self.start

    @property
    def text_bytes(self) -> int:
        """The size of the whole file's text, which is a guess if it is compressed."""
        return self.file.size * (4 if self.file.codec else 1)

    @property
    def is_long(self) -> bool:
        """Whether the file has `LONG_BYTES` of text or more."""
        return self.text_bytes >= LONG_BYTES

    def split(self, n_top_lines: int = 0) -> list[TextSpan]:
        """Cuts the file into spans of about `PIECE_BYTES`, if it can. The first span has all `n_top_lines`."""
        step, size = interface.PIECE_BYTES, self.file.size
        if size <= step or self.file.codec or codecs.lookup(self.encoding).name not in _SPLITTABLE:
            return [self]
        with self.file.open_seekable() as source:
            top = 0
            for _ in range(n_top_lines):
                top = _next_line(source, top)
            cuts = sorted({0, *(_next_line(source, offset) for offset in range(top + step, size, step)), size})
        return [replace(self, start=start, stop=stop) for start, stop in zip(cuts, cuts[1:])]

    def blocks(
        self, whole: Callable[[bytes], int] = whole_lines, unfinished: str = "", first: int = _FIRST_BLOCK_CHARS
    ) -> Iterator[TextBlock]:
        """The text, in blocks that grow from the size `first`, so that a look at the top is cheap.

        `whole` says how much of some text is whole rows. A row that does not end within the span or within
        `MAX_LINE_BYTES` is refused with the message `unfinished`.
        """
        line, rest, n_chars = 1, b"", min(first, BLOCK_CHARS)
        with self._open(self.start, self.stop, self.encoding) as read:
            # Reading as much again as is left over keeps the time linear when a row does not end.
            while len(rest) <= MAX_LINE_BYTES and (chunk := read(max(n_chars, len(rest)))):
                data = rest + self._checked(chunk, line, rest)
                end = whole(data)
                data, rest, n_chars = data[:end], data[end:], min(n_chars * 4, BLOCK_CHARS)
                if data:
                    yield TextBlock(line, data)
                    line += count_lines(data)
        if len(rest) > MAX_LINE_BYTES and not whole_lines(rest):
            raise self.error(f"this line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB", line)
        if len(rest) > MAX_LINE_BYTES or (rest and whole(rest + b"\n") <= len(rest)):
            raise self.error(unfinished, line)
        if rest:
            yield TextBlock(line, rest + b"\n")

    def top_lines(self, n_below: int = N_TOP_ROWS) -> list[str]:
        """The first line that is not blank, the blank ones above it, and `n_below` lines below it."""
        lines = (line.decode() for block in self.blocks(first=TOP_CHARS) for line in block.data.splitlines())
        top = []
        for line in lines:
            top.append(line)
            if line.strip():
                break
        return top + list(itertools.islice(lines, n_below))

    def error(self, problem: str, line: int) -> ValueError:
        """An error at a line of this span. Only now are the lines before the span counted."""
        n_before = 0
        if self.start:
            with self._open(0, self.start, "utf-8") as read:
                while chunk := read(BLOCK_CHARS):
                    n_before += count_lines(chunk)
        return self.file.error(problem, n_before + line)

    def blame(self, lines: Any) -> RowError:
        """A `RowError` for rows that start on these `lines` of the span."""
        return lambda problem, row: self.error(problem, int(lines[row]))

    @contextlib.contextmanager
    def _open(self, start: int, stop: int | None, encoding: str) -> Iterator[Callable[[int], bytes]]:
        """Gives a function that reads about so many characters as UTF-8, which is invalid where the file is."""
        with self.file.open() if stop is None else self.file.open_seekable() as source:
            stream = source if stop is None else source.get_stream(start, stop - start)
            if codecs.lookup(encoding).name == "utf-8":
                yield partial(_read_utf8, io.BufferedReader(stream))
            else:
                yield partial(self._recoded, io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n"))

    def _recoded(self, stream: io.TextIOWrapper, n_chars: int) -> bytes:
        try:
            chunk = stream.read(n_chars)
            while chunk.endswith("\r") and (more := stream.read(1)):  # Keeps a CRLF in one chunk.
                chunk += more
        except UnicodeError:
            raise self.file.error(self._wrong_encoding()) from None
        return chunk.encode(errors="surrogatepass")

    def _checked(self, data: bytes, line: int, before: bytes) -> bytes:
        """Returns `data` without byte-order marks. It follows the text `before`, which starts on `line`."""
        if not data.isascii():
            try:
                has_bom = "\ufeff" in data.decode()
            except UnicodeDecodeError as error:
                raise self.error(self._wrong_encoding(), line + count_lines(before + data[: error.start])) from None
            if has_bom:  # Files that were joined end to end have them further down too.
                data = (data if before else _BOMS.sub(b"", data, 1)).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if (at := data.find(b"\0")) >= 0:
            problem = "found a NUL character. Remove it, or if the file is UTF-16, pass encoding='utf-16'"
            raise self.error(problem, line + count_lines(before + data[:at]))
        return data

    def _wrong_encoding(self) -> str:
        return f"this is not {self.encoding} text. Pass the file's own encoding, such as encoding='utf-16' or 'latin-1'"


def _read_utf8(stream: io.BufferedReader, n_bytes: int) -> bytes:
    """Reads on to the end of a line if that is near, and in any case cuts neither a character nor a CRLF."""
    chunk = stream.read(n_bytes) + stream.readline(n_bytes // 4)
    for _ in range(0 if chunk.endswith(b"\n") else 3):
        following = stream.peek(1)[:1]
        if b"\x80" <= following < b"\xc0" or (chunk.endswith(b"\r") and following == b"\n"):
            chunk += stream.read(1)
    return chunk


def _next_line(source: pa.NativeFile, offset: int) -> int:
    """Where the first line after `offset` starts, or the file's size if none does within the limit of a line."""
    for position in range(offset, min(offset + MAX_LINE_BYTES, source.size()), _PROBE_BYTES):
        # One byte of overlap shows whether a carriage return has a line feed after it.
        if found := _LINE_END.search(source.read_at(_PROBE_BYTES + 1, position)):
            return position + found.end()
    return int(source.size())


@dataclass(frozen=True)
class LinePiece(RowPiece):
    """Parses a block at once, and if anything is wrong with it, a line at a time to find out where."""

    span: TextSpan

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        """The rows, and the number of literals left out. Raises ValueError if the block needs a closer look."""
        raise ValueError("this format has no way to parse many lines at once")

    @abstractmethod
    def _parse_line(self, line: bytes) -> tuple[Sequence[Sequence[Any]], int]:
        """The same for one line. A row has a value for each position of the selection. A bad line is a ValueError."""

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

    def _traced_rows(self) -> Iterator[tuple[pa.Table, RowError]]:
        return (self._line_by_line(block, Skipped()) for block in self.span.blocks())

    def _line_by_line(self, block: TextBlock, skipped: Skipped) -> tuple[pa.Table, RowError]:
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
