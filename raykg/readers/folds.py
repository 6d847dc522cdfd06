"""Tells the numbered parts of a split from folds and subsets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.interface import Piece
from raykg.readers.messages import shorten, warn
from raykg.readers.rows import RowPiece, row_pieces, sample_of
from raykg.readers.splits import bare_number

_ROWS_TO_PROBE, _ROWS_TO_COMPARE = 1000, 1 << 18


def warn_of_folds(splits: Mapping[str, Sequence[Piece]]) -> None:
    """Warns if numbered files that a folder gives as parts of train seem to be folds, or subsets of each other."""

    def numbered(part: str) -> dict[int, RowPiece]:
        pieces = reversed(row_pieces(splits.get(part, ())))
        return {number: piece for piece in pieces if (number := bare_number(piece.name)) is not None}

    trains, tests = numbered("train"), numbered("test")
    if len(trains) < 2:
        return
    first, second = (trains[number] for number in sorted(trains)[:2])
    # With just two folds, the train files have nothing in common, but one of them is the other's test file.
    overlapping = (each for each in (second, tests.get(sorted(trains)[1])) if each and _overlap(first, each))
    if max(trains) - min(trains) >= len(trains):
        doubt = f"the files of train are numbered {shorten(sorted(trains))}, with gaps"
    elif other := next(overlapping, None):
        doubt = f"many of its triples are in {other.name!r} too"
    else:
        return
    warn(
        first.name,
        f"{doubt}, so these may be folds or subsets, but they are read as parts of one graph. Pass a glob that matches "
        f"just one set, such as '*{min(trains)}.*', or if they are parts, all of them",
    )


def _overlap(one: RowPiece, other: RowPiece) -> bool:
    """Whether over a quarter of the first triples of either piece are among the first triples of the other."""
    samples = [sample_of(piece, _ROWS_TO_COMPARE) for piece in (one, other)]
    if None in samples or one.has_ids:
        return False
    tab = pa.scalar("\t", pa.large_string())
    keys = sorted((pc.binary_join_element_wise(*each.columns, tab) for each in samples if each), key=len)
    probes = keys[0][:_ROWS_TO_PROBE].unique()
    return 4 * len(keys[1].filter(pc.is_in(keys[1], probes)).unique()) > len(probes)
