"""Checks the headers of an input's TSV and CSV files against each other and against the triples."""

from __future__ import annotations

import itertools
import re
import warnings
from collections import Counter
from typing import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.interface import ROLES, Piece
from raykg.readers.options import Options
from raykg.readers.text.delimited import DelimitedPiece
from raykg.readers.text.row_format import doubt_about_header

Triple = Sequence[str]

_BATCHES_TO_SEARCH = 16
_ROWS_TO_BE_SURE = 10
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()-]+")
_PANDAS_NAMES = ("0", "1", "2")


def check_headers(pieces: Iterable[Piece], options: Options) -> None:
    delimited = [piece for piece in pieces if isinstance(piece, DelimitedPiece)]
    starts = [piece for piece in delimited if piece.span.start == 0]
    _check_agreement(starts)
    if options.header is None and not all(piece.row_format.header for piece in starts):
        _check_first_rows(starts, delimited)


def _check_agreement(files: Sequence[DelimitedPiece]) -> None:
    """Refuses a file whose columns were taken by position when another file's header casts doubt on that."""
    formats = {file.name: file.row_format for file in files}
    headed = {(each.header, each.positions): name for name, each in formats.items() if each.header}
    for file in files:
        for (header, positions), other in () if file.row_format.by_name else headed.items():
            if file.row_format.header and file.row_format.header != header:
                raise file.span.file.error(
                    f"its header would be {file.row_format.header}, but that of {other!r} is {header}. "
                    "With header= set, every file needs the same header"
                )
            if file.row_format.positions != positions:
                raise file.span.file.error(
                    f"it has no header, and {other!r} has the columns {header}, so its order is unclear. "
                    f"Add a header, or pass columns={positions[:3]} if the order is the same"
                )


def _check_first_rows(files: Sequence[DelimitedPiece], pieces: Sequence[DelimitedPiece]) -> None:
    """Refuses, or warns of, a first row that shares no label with the triples and so may be an unknown header."""
    tops = {file: file.top_triples() for file in files}
    sample = [file.row_format.labels(row)[:3] for file, rows in tops.items() for row in rows]
    for file, rows in tops.items():
        if file.row_format.header or not rows:
            continue
        first = file.row_format.labels(rows[0])[:3]
        if first == _PANDAS_NAMES and file.dialect.quoting:
            doubt = file.span.error(doubt_about_header(rows[0], "pandas writes it for unnamed columns"), rows[0].line)
            is_likely, is_possible = _pattern(first) not in (_pattern(row) for row in sample if row != first), True
        elif others := _unrelated_rows(first, sample, pieces):
            doubt = file.span.error(doubt_about_header(rows[0], "no other row has any of its labels"), rows[0].line)
            # A later file may well start with a triple that train knows nothing of.
            is_likely = file is files[0] and len(others) >= _ROWS_TO_BE_SURE and _hang_together(others)
            is_possible = len(rows) > 1 and all(map(_COLUMN_NAME.fullmatch, first))
        else:
            continue
        if is_likely and len(rows) > 1:
            raise doubt
        if is_possible:
            warnings.warn(str(doubt), stacklevel=1)


def _unrelated_rows(first: Triple, sample: Sequence[Triple], pieces: Sequence[Piece]) -> list[Triple]:
    """The rest of the sample, if no row shares a label with `first` or looks like it."""
    # Rows with only these labels are no evidence: they may be the same header, further down or in another file.
    labels = set(first)
    if any(0 < sum(label in labels for label in triple) < 3 for triple in sample):
        return []
    others = [triple for triple in sample if labels.isdisjoint(triple)]
    return [] if _pattern(first) in map(_pattern, others) or _shared_further_down(first, pieces) else others


def _pattern(triple: Triple) -> list[str]:
    """The labels with every number replaced by 0, so that `Q1 P31 Q5` and `Q42 P19 Q350` are equal."""
    return [re.sub(r"\d+", "0", label) for label in triple]


def _shared_further_down(triple: Triple, pieces: Sequence[Piece]) -> bool:
    labels = pa.array(triple, pa.large_string())
    for batch in itertools.islice((batch for piece in pieces for batch in piece.batches()), _BATCHES_TO_SEARCH):
        n_shared = np.sum([pc.is_in(batch[role], labels).to_numpy(zero_copy_only=False) for role in ROLES], axis=0)
        if (n_shared % 3).any():
            return True
    return False


def _hang_together(triples: Sequence[Triple]) -> bool:
    """Whether nine in ten triples share a label with another one."""
    counts = Counter(label for triple in triples for label in set(triple))
    return 10 * sum(all(counts[label] == 1 for label in triple) for triple in triples) <= len(triples)
