"""Checks the headers of an input's TSV and CSV files against each other and against the triples."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Iterable, Sequence, Tuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.column_names import RELATION_NAMES, hinted_roles, plain
from raykg.readers.interface import ROLES, Piece
from raykg.readers.options import Options
from raykg.readers.rows import is_among, sample_of, top_tables
from raykg.readers.text.delimited import DelimitedPiece
from raykg.readers.text.row_format import doubt_about_header

Triple = Tuple[str, ...]  # In an edge list, it has just two labels.

_ROWS_TO_BE_SURE = 10
_UNLIKELY = 0.02
_IDENTIFIER = re.compile(r"[/\d]")
_CAPITAL = re.compile("[A-Z]")
_NUMBERED_NAME = re.compile(r"(.{3,}?)(?:[ _]?1|[ _]a)\t\1(?:[ _]?2|[ _]b)", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()-]+")


def check_headers(pieces: Iterable[Piece], options: Options) -> None:
    """Refuses files whose headers disagree, and a first row that may be an unknown header."""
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
    """Refuses a first row that has so little in common with the triples that it may be a header."""
    tops = [{row: tuple(row.fields[at] for at in file.selection.order) for row in file.top_triples()} for file in files]
    sample = [triple for top in tops for triple in top.values()]
    n_files_started = Counter(next(iter(top.values()), None) for top in tops)
    for file, top in zip(files, tops):
        if file.row_format.header or len(top) < 2:
            continue
        row, first = next(iter(top.items()))
        if file.dialect.quoting and first in (("0", "1", "2"), ("0", "1")):
            reason: str | None = "pandas writes it for unnamed columns"
        else:
            reason = _why_header(first, sample, pieces, file is files[0], is_repeated=n_files_started[first] > 1)
        if reason:
            raise file.span.error(doubt_about_header(row, reason), row.line)


def _why_header(
    first: Triple, sample: Sequence[Triple], pieces: Sequence[DelimitedPiece], is_first_file: bool, is_repeated: bool
) -> str | None:
    """Why `first` may be a header, if it may. It takes more than that no other row has its labels."""
    # Rows with only these labels are no evidence: they may be the same header, further down or in another file.
    others, pattern = list(itertools.filterfalse(set(first).issuperset, sample)), _pattern(first)
    names_relation = len(first) == 3 and plain(first[1]) in RELATION_NAMES and first[1] != "rel"
    # A row is a triple if its head and its tail look like another's.
    looks_alike = any((its[0], its[-1]) == (pattern[0], pattern[-1]) for its in map(_pattern, others))
    if not others or (looks_alike and not names_relation):
        return None
    reads_like_names = all(map(_COLUMN_NAME.fullmatch, first))
    # So it is if another has its relation. In an edge list, the head stands in for that.
    if any(triple[-2] == first[-2] for triple in others):
        names_ends = reads_like_names and {"head", "tail"} <= set(hinted_roles(first).values())
        is_alone = names_ends and not {first[0], first[-1]} <= _shared_labels(first, pieces, to_the_end=True).keys()
        return "it reads like column names" if is_alone else None

    shared = _shared_labels(first, pieces)
    if "relation" in shared.get(first[1], ()):
        return None
    if reads_like_names and names_relation:
        return f"no other row has the relation {first[1]!r}"
    if reads_like_names and all(triple[0].isdecimal() and triple[-1].isdecimal() for triple in others):
        return "it has words where the other rows have numbers"
    if reads_like_names and is_repeated and not shared:
        return "another file starts with it too, and no other row has any of its labels"
    if reads_like_names and len(shared) <= 1 and _names_ends(first):
        return "it reads like column names, and no other row has its relation"
    # A later file may well start with a triple that train knows nothing of.
    if not is_first_file or len(others) < _ROWS_TO_BE_SURE or len(shared) > int(reads_like_names and len(first) == 3):
        return None
    ends = [label for triple in others for label in (triple[0], triple[-1])]
    for feature, sign in (("digits or slashes", _IDENTIFIER), ("capitals", _CAPITAL)):
        if all(map(sign.search, ends)) and not sign.search(first[0] + first[-1]):
            return f"no other row has its relation, and all their entities have {feature}"
    if not all(map(_IDENTIFIER.search, first)) and _chance_of_new_labels(pieces[0], bool(shared)) < _UNLIKELY:
        return "its labels are new, while the other rows use theirs again and again"
    return None


def _names_ends(first: Triple) -> bool:
    """Whether it starts with a word such as `source`, ends with one such as `target`, or has `gene1` and `gene2`."""
    hints = hinted_roles([first[0], first[-1]])
    return (
        hints.get(0) == "head" or hints.get(1) == "tail" or bool(_NUMBERED_NAME.fullmatch(f"{first[0]}\t{first[-1]}"))
    )


def _pattern(triple: Triple) -> list[str]:
    """The labels with every number replaced by 0, so that `Q1 P31 Q5` and `Q42 P19 Q350` are equal."""
    return [re.sub(r"\d+", "0", label) for label in triple]


def _shared_labels(first: Triple, pieces: Sequence[DelimitedPiece], to_the_end: bool = False) -> dict[str, set[str]]:
    """The labels of `first` that other rows have, each with its roles there. It may stop once the relation is one."""
    shared: dict[str, set[str]] = {}
    for table in top_tables(pieces):
        n_shared = np.sum([np.asarray(is_among(table[role], first)) for role in ROLES], axis=0)
        rows = table.filter((n_shared > 0) & (n_shared < len(first)))
        for role, label in itertools.product(ROLES, first):
            if np.any(is_among(rows[role], [label])):
                shared.setdefault(label, set()).add(role)
        if not to_the_end and ("relation" in shared.get(first[1], ()) or (shared and len(first) == 2)):
            break
    return shared


def _chance_of_new_labels(piece: DelimitedPiece, but_one: bool) -> float:
    """How likely a triple is to have a relation and two entities, or `but_one`, that no other row has.

    The share of labels that occur just once estimates the chance that the next one is new.
    """
    sample = sample_of(piece)
    if sample is None:
        return 1.0

    def chance(*roles: str) -> float:
        labels = pa.chunked_array([chunk for role in roles for chunk in sample[role].chunks])
        return int(np.count_nonzero(pc.value_counts(labels).field("counts").to_numpy() == 1)) / len(labels)

    relation, entity = chance("relation") if "relation" in piece.selection.positions else 1.0, chance("head", "tail")
    return relation * (min(2 * entity, 1.0) if but_one else entity**2)
