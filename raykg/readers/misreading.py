"""Warns where only the content suggests a misreading. Each check looks at the top of the files, not at all of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.column_names import hinted_roles, plain
from raykg.readers.ids import are_integers
from raykg.readers.interface import ROLES, Piece
from raykg.readers.messages import warn
from raykg.readers.options import Options
from raykg.readers.rows import RowPiece, row_pieces, sample_of, top_tables
from raykg.readers.selection import SIGN

_NO_DOT = "If labels have no spaces, leave it out with delimiter='whitespace', columns=(0, 1, 2)"
_INDEX_NAMES = ("", "id", "index", "unnamed:_0")


def refuse_misreading(splits: Mapping[str, Sequence[Piece]], options: Options) -> None:
    """Runs all the checks."""
    warn_of_misreading(splits["train"])
    for split in splits.values():
        warn_of_false_triples(split)


def warn_of_misreading(pieces: Sequence[Piece]) -> None:
    """Warns if the first file among `pieces` seems to hold something other than labels in the columns chosen."""
    piece = next((piece for piece in row_pieces(pieces) if not piece.has_ids), None)
    if piece is None or (sample := sample_of(piece)) is None:
        return
    options, selection = piece.options, piece.selection
    is_order_assumed = not (options.columns or selection.by_name)
    if are_integers(sample, [role for role in ROLES if role in selection.positions]):
        if not (options.integers or options.type_columns or options.taken_by_node_table is not None):
            order = ", and columns= unless the order is head, relation, tail" if is_order_assumed else ""
            found = "its labels are all integers, and they get new ids. To keep them as the ids, pass integers='ids'"
            warn(piece.name, f"{found}{order}. If they are just labels, pass integers='labels'")
    elif is_order_assumed and "relation" in selection.positions and (doubt := _other_order(sample)):
        warn(piece.name, f"{doubt}. If the order is head, relation, tail, pass columns=(0, 1, 2)")
    elif not options.columns and (doubt := _source_as_provenance(piece)):
        warn(piece.name, doubt)
    if options.format is None and _all_match(sample["tail"], r"[\s>]\.$"):
        advice = "If this is N-Triples, pass format='ntriples'" if sample["head"][0].as_py()[0] in "<_" else _NO_DOT
        warn(piece.name, f"every tail ends in a dot. {advice}. To keep the dots, name the format, as in format='tsv'")


def warn_of_false_triples(pieces: Sequence[Piece]) -> None:
    """Warns if a column that is not read has just 1 and -1, as the test sets for triple classification do."""
    signed = [piece for piece in row_pieces(pieces) if SIGN in piece.selection.positions]
    if not signed:
        return
    piece, at, values = signed[0], signed[0].selection.positions[SIGN], set()
    pairs = [{"1", "-1"}, {"1", "0"}] if plain(piece.selection.names[at]) == "label" else [{"1", "-1"}]
    for table in top_tables(signed):
        values |= {value.lstrip("+") for value in table[SIGN].unique()[:5].to_pylist()}
        if not any(values <= pair for pair in pairs):
            return
    if false := values - {"1"}:
        warn(
            piece.name,
            f"column {at} has just 1 and {false.pop()}, which often mark true and false triples, but all are read as "
            f"true. To leave out the false ones, pass truth_column={at}. To keep them and the column, pass "
            f"extra={{'sign': {at}}}",
        )


def _other_order(sample: pa.Table) -> str | None:
    """In a graph, heads and tails have labels in common. If they have none, the relations should have none either."""
    distinct = {role: sample[role].unique() for role in ROLES}
    if pc.is_in(distinct["head"], distinct["tail"]).true_count:
        return None
    middle = distinct["relation"]
    for end, other, columns in (("head", "tail", (0, 2, 1)), ("tail", "head", (1, 0, 2))):
        n_shared = pc.is_in(middle, distinct[end]).true_count
        if not n_shared:
            continue
        if end == "head" and _all_match(sample["tail"], r"^[-+]?\d*\.?\d+([eE][-+]?\d+)?$"):
            return (
                "the first two columns share labels and the third has numbers, so this may be an edge list with "
                "weights. If so, pass columns=(0, 1), extra={'weight': 2}. If the numbers are relations, "
                "pass columns=(0, 2, 1)"
            )
        # One label, or small integers, can be shared by chance. But then the relations are the fewest.
        may_be_chance = n_shared == 1 or are_integers(sample, ["relation"])
        if not may_be_chance or len(middle) >= len(distinct[other]):
            return (
                f"its heads and tails share no label, but its {end}s and relations do, so the relation may be in "
                f"column {columns[1]}. If so, pass columns={columns}"
            )
    return None


def _source_as_provenance(piece: RowPiece) -> str | None:
    """A column named source, after the relation and the target, may say where a triple is from."""
    names, positions = piece.selection.names, piece.selection.positions
    head, *others = piece.selection.order
    if plain(names[head]) != "source" or head < max(others):
        return None
    unused = [at for at in range(min(others)) if at not in positions.values() and plain(names[at]) not in _INDEX_NAMES]
    if not unused or hinted_roles(names).get(unused[-1]) == "relation":
        return None
    as_read, other = (tuple(names[at] for at in (first, *others)) for first in (head, unused[-1]))
    return (
        f"the column {names[head]!r} is read as the head, but it may say where a triple is from. If the head is "
        f"{other[0]!r}, pass columns={other}; if not, columns={as_read}"
    )


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())
