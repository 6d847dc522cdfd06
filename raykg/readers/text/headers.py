"""Checks the headers of an input's TSV and CSV files against each other and against the triples."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Iterable, Sequence, Tuple

import numpy as np

from raykg.readers.interface import ROLES, Piece
from raykg.readers.messages import warn
from raykg.readers.options import Options
from raykg.readers.rows import is_among, top_tables
from raykg.readers.text.delimited import DelimitedPiece
from raykg.readers.text.row_format import doubt_about_header

Triple = Tuple[str, ...]  # In an edge list, it has just two labels.

_ROWS_TO_BE_SURE = 10
_RELATION_NAMES = ("relation", "relationship", "predicate")
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()-]+")


def check_headers(pieces: Iterable[Piece], options: Options) -> None:
    """Refuses files whose headers disagree, and refuses or warns of a first row that may be an unknown header."""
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
    """Refuses, or warns of, a first row that has so little in common with the triples that it may be a header."""
    tops = [{row: tuple(row.fields[at] for at in file.selection.order) for row in file.top_triples()} for file in files]
    sample = [triple for top in tops for triple in top.values()]
    for file, top in zip(files, tops):
        if file.row_format.header or len(top) < 2:
            continue
        row, first = next(iter(top.items()))
        # A later file may well start with a triple that train knows nothing of.
        reason, is_likely = _doubt(first, sample, pieces, file.dialect.quoting, file is files[0])
        if is_likely:
            raise file.span.error(doubt_about_header(row, reason), row.line)
        if reason:
            warn(file.name, doubt_about_header(row, reason), row.line)


def _doubt(
    first: Triple, sample: Sequence[Triple], pieces: Sequence[DelimitedPiece], is_csv: bool, is_first_file: bool
) -> tuple[str, bool]:
    """Why `first` may be a header, if it may, and whether that is likely."""
    if is_csv and first in (("0", "1", "2"), ("0", "1")):
        alike = any(_pattern(triple) == _pattern(first) for triple in sample if triple != first)
        return "pandas writes it for unnamed columns", not alike
    # Rows with only these labels are no evidence: they may be the same header, further down or in another file.
    labels, pattern, others = set(first), _pattern(first), []
    for triple in itertools.filterfalse(labels.issuperset, sample):
        # A row is a triple if another has its relation, or looks like it. In an edge list, the head stands in for that.
        if triple[-2] == first[-2] or _pattern(triple) == pattern:
            return "", False
        others.append(triple)
    if not others:
        return "", False
    shared = _shared_labels(first, pieces)
    is_sure = is_first_file and len(others) >= _ROWS_TO_BE_SURE and _hang_together(others)
    reads_like_names = all(map(_COLUMN_NAME.fullmatch, first))
    if not shared and (is_sure or reads_like_names):
        return "no other row has any of its labels", is_sure
    if reads_like_names and len(first) == 3 and "relation" not in shared.get(first[1], ()):
        is_odd = is_sure and len(shared) == 1 and 2 * len({triple[1] for triple in others}) <= len(others)
        if is_odd or first[1].lower() in _RELATION_NAMES:
            return f"no other row has the relation {first[1]!r}", False
    return "", False


def _pattern(triple: Triple) -> list[str]:
    """The labels with every number replaced by 0, so that `Q1 P31 Q5` and `Q42 P19 Q350` are equal."""
    return [re.sub(r"\d+", "0", label) for label in triple]


def _shared_labels(first: Triple, pieces: Sequence[DelimitedPiece]) -> dict[str, set[str]]:
    """The labels of `first` that other rows have, each with its roles there. It stops once `first` proves a triple."""
    shared: dict[str, set[str]] = {}
    for table in top_tables(pieces):
        n_shared = np.sum([np.asarray(is_among(table[role], first)) for role in ROLES], axis=0)
        rows = table.filter((n_shared > 0) & (n_shared < len(first)))
        for role, label in itertools.product(ROLES, first):
            if np.any(is_among(rows[role], [label])):
                shared.setdefault(label, set()).add(role)
        if "relation" in shared.get(first[1], ()) or (shared and len(first) == 2):
            break
    return shared


def _hang_together(triples: Sequence[Triple]) -> bool:
    """Whether nine in ten triples share a label with another one."""
    counts = Counter(label for triple in triples for label in set(triple))
    return 10 * sum(all(counts[label] == 1 for label in triple) for triple in triples) <= len(triples)
