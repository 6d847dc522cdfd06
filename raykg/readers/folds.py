"""Tells the parts of a split from folds and subsets, which are named alike but must not be joined."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.interface import ROLES, Piece
from raykg.readers.messages import content_error, shorten
from raykg.readers.splits import TO_JOIN, bare_number, splits_named_in
from raykg.readers.tables import as_mark

_ROWS_TO_PROBE, _ROWS_TO_COMPARE = 1000, 1 << 18
_VARIANT = re.compile(r"(?<![a-z])(k?fold|cv|seed|run|subset|split(?!=[a-z]))(?![a-z])")
_PART = re.compile(r"(?<![a-z])(part|shard|chunk)[-_]?\d|\d-of-\d|split=[a-z]+")


def refuse_folds(splits: Mapping[str, Sequence[Piece]], is_glob: bool) -> None:
    """Raises a ValueError if files that were taken for parts of a split overlap, or are numbered with gaps.

    A glob may well pick parts with gaps.
    """
    files = {part: _possible_folds(pieces) for part, pieces in splits.items()}
    for part, its_files in files.items():
        if len(its_files) < 2:
            continue
        first, *rest = its_files
        numbers = sorted({number for number in map(bare_number, its_files) if number is not None})
        # With just two folds, the train files have nothing in common, but one of them is the other's test file.
        tests = files.get("test", {}) if part == "train" and len(files.get("test", ())) > 1 else {}
        others = {name: {**its_files, **tests}[name] for name in (rest[0], rest[-1], *list(tests)[1:2])}
        if not is_glob and numbers and numbers[-1] - numbers[0] >= len(numbers):
            doubt = f"the files of {part} are numbered {shorten(numbers)}, with gaps"
        elif other := next((name for name, pieces in others.items() if _overlap(its_files[first], pieces)), None):
            doubt = f"many of its triples are in {other!r} too"
        else:
            continue
        raise content_error(
            first,
            f"{doubt}, so these seem to be folds or subsets, and not parts of one split. Pass a dict with one file "
            f"for each split, or a glob that matches just those. {TO_JOIN}",
        )


def first_rows(tables: Iterable[pa.Table], n_row: int) -> Iterator[pa.Table]:
    """The first `n_row` rows of `tables`, of which no more are read than needed."""
    for table in tables:
        yield table[:n_row]
        n_row -= len(table)
        if n_row <= 0:
            return


def text_tables(pieces: Iterable[Piece], with_extra: bool = False) -> Iterator[pa.Table]:
    """The triples of `pieces`, with ids as their digits, and perhaps their further columns as text."""
    for batch in (batch for piece in pieces for batch in piece.batches()):
        yield pa.table({name: as_mark(batch[name]) for name in (batch.schema.names if with_extra else ROLES)})


def row_keys(table: pa.Table) -> pa.ChunkedArray:
    """A text for each row of a table of text, which is equal for equal rows."""
    return pc.binary_join_element_wise(*table.columns, pa.scalar("\t", pa.large_string()), null_handling="replace")


def _possible_folds(pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    """By file, the pieces of those files that are each named as a whole split or a fold, and not as a part.

    Others, such as a file for each year, may repeat each other's triples with good reason.
    """
    files: dict[str, list[Piece]] = {}
    for piece in pieces:
        files.setdefault(piece.name, []).append(piece)
    folder = posixpath.dirname(posixpath.commonprefix(list(files)))
    below = {name: name[len(folder) :] for name in files}
    return {
        name: files[name]
        for name, path in below.items()
        if _VARIANT.search(path.lower()) or (splits_named_in(path) and not _PART.search(path.lower()))
    }


def _overlap(one: Sequence[Piece], other: Sequence[Piece]) -> bool:
    """Whether over a quarter of the first triples of the shorter file are among the first triples of the other."""
    tops = [list(first_rows(text_tables(pieces, with_extra=True), _ROWS_TO_COMPARE)) for pieces in (one, other)]
    if not all(tops):
        return False
    shorter, longer = sorted((row_keys(pa.concat_tables(top)) for top in tops), key=len)
    probes = shorter[:_ROWS_TO_PROBE].unique()
    return 4 * len(longer.filter(pc.is_in(longer, probes)).unique()) > len(probes)
