"""Refuses an input whose content suggests that it is being misread, and names the option that settles it either way.

Each check starts with the top of the files, and reads on only if that leaves a doubt.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.ids import are_integers
from raykg.readers.interface import EDGE_ROLES, ROLES, Piece, content_error, shorten
from raykg.readers.marks import SIGNS, are_row_numbers
from raykg.readers.options import FileOptions
from raykg.readers.selection import SIGN, TRUTH, hinted_roles, kind_named, plain
from raykg.readers.tables import NO, SAMPLE_ROWS, SEARCH_ROWS, YES, RowPiece, row_pieces, sample_of, top_tables
from raykg.readers.text.delimited import DelimitedPiece
from raykg.readers.text.small_files import samples_of

_ROWS_OF_LATER_FILES = 1000
# With no labels in common to go by, the middle column needs this many labels, and this many times as many as another.
_MANY_LABELS, _MANY_TIMES = 20, 5
_ENDS = (("head", "tail"), ("tail", "head"))
_INDEX_NAMES = ("", "id", "index", "unnamed:_0")
NUMBER = r"^[-+]?\d*\.?\d+([eE][-+]?\d+)?$"
_TO_ALIGN = "If its columns differ from train's, make them alike, or give every file a header"


def refuse_misreading(splits: Mapping[str, Sequence[Piece]], options: FileOptions) -> None:
    """Checks the first file of train by itself, and the other files and splits against that."""
    refuse_false_triples(splits)
    refuse_merged_spaces([piece for pieces in splits.values() for piece in pieces], options)
    _refuse_ids_in_other_order(splits, options)
    labelled = {part: [piece for piece in row_pieces(pieces) if not piece.has_ids] for part, pieces in splits.items()}
    train = labelled.get("train", [])
    first, sample = next(((piece, top) for piece in train if (top := sample_of(piece))), (None, None))
    if first is None or sample is None:
        return
    if not options.columns and (doubt := _other_columns(first, sample)):
        raise content_error(first.name, doubt)
    _refuse_closing_dots(first, sample)
    relations = sample["relation"].unique()
    for part, pieces in labelled.items():
        files = {piece.name: piece for piece in reversed(pieces) if piece.name != first.name}.values()
        # Where headers name the columns, one file speaks for a split, which may have thousands.
        telling = [piece for piece in files if piece is pieces[0] or not piece.selection.has_names]
        for piece, top in samples_of(telling, _ROWS_OF_LATER_FILES):
            if top:
                _refuse_closing_dots(piece, top)
                if not (piece.selection.has_names or options.new_relations):
                    _refuse_other_layout(piece, top, first, relations)
        if part != "train" and not options.new_relations and len(train) == len(splits["train"]):
            _refuse_foreign_split(part, pieces, train, sample)
    _refuse_bare_integers(first, sample)


def refuse_false_triples(splits: Mapping[str, Sequence[Piece]]) -> None:
    """Refuses an unread column that seems to mark triples as false, and a `truth_column` that leaves a split empty."""
    found: dict[str, RowPiece] = {}
    for part, pieces in splits.items():
        judged = [piece for piece in row_pieces(pieces) if TRUTH in piece.selection]
        if judged and not any(map(len, top_tables(judged))) and any(piece.has_rows() for piece in judged):
            raise content_error(
                judged[0].name,
                f"truth_column={judged[0].options.truth_column!r} would leave out every triple of {part}. A constant "
                "column marks nothing, so do without that option. If the file lists negatives, it is no split",
            )
        found.update(_signs([piece for piece in row_pieces(pieces) if SIGN in piece.selection.positions]))
    true, false = ([value for value in values if value in found] for values in (YES, NO))
    if true and false:
        piece = found[false[0]]
        at = piece.selection.positions[SIGN]
        column = piece.selection.names[at] if piece.selection.has_names else at
        raise content_error(
            piece.name,
            f"column {column!r} is not read, but it has just {true[0]} and {false[0]}, which often mark true and false "
            f"triples. To leave out the false ones, pass truth_column={column!r}. To keep them and the column, pass "
            f"extra={{'sign': {column!r}}}",
        )


def _signs(pieces: Sequence[RowPiece]) -> dict[str, RowPiece]:
    """Each value in the column of signs, with a piece that has it. Empty if the column has other values too."""
    found: dict[str, RowPiece] = {}
    n_row = 0
    for piece in pieces:
        is_label = plain(piece.selection.names[piece.selection.positions[SIGN]]) == "label"
        allowed = {"", *((*YES, *NO) if is_label else SIGNS)}
        # False triples may all come last, so the last piece is read to its end.
        for table in top_tables([piece], sys.maxsize if piece is pieces[-1] else SEARCH_ROWS - n_row):
            n_row += len(table)
            values = table[SIGN].unique()[: len(allowed) + 1].to_pylist()
            if not allowed.issuperset(values):
                return {}
            found = {**dict.fromkeys(values, piece), **found}
    return found


def _refuse_ids_in_other_order(splits: Mapping[str, Sequence[Piece]], options: FileOptions) -> None:
    """Refuses an array of ids that seems to have OpenKE's order, with the relation last."""
    for pieces in () if options.columns else splits.values():
        for piece in row_pieces(pieces)[:1]:
            top = sample_of(piece) if piece.has_ids else None
            if top and _odd_one_by_range({role: top[role].unique() for role in ROLES}) == "tail":
                raise content_error(
                    piece.name,
                    "its middle column seems to hold entities, since it has more and higher ids than the last. If the "
                    "relation is last, pass columns=(0, 2, 1). If the order is head, relation, tail, pass "
                    "columns=(0, 1, 2)",
                )


def _other_columns(piece: RowPiece, sample: pa.Table) -> str | None:
    """Why other columns may be the head, the relation and the tail, if they may."""
    if piece.selection.by_name:
        return _source_as_provenance(piece)
    if "relation" not in piece.selection.positions:
        return None
    doubt = _other_order(sample, is_wide=len(piece.selection.names) > len(ROLES))
    return doubt and f"{doubt}. If the order is head, relation, tail, pass columns=(0, 1, 2)"


def _other_order(sample: pa.Table, is_wide: bool) -> str | None:
    """Why the first or the last column may hold the relations, or no labels at all, if it may."""
    distinct = {role: sample[role].unique() for role in ROLES}
    middle, tails = distinct["relation"], distinct["tail"]
    is_numbered = are_row_numbers(sample["head"][:_ROWS_OF_LATER_FILES].to_pylist())
    if is_numbered and is_wide and len(middle) > len(tails):
        return "its first column seems to number the rows. If so, pass columns=(1, 2, 3)"
    cause = "its middle column seems to hold entities, since it {}"
    if are_integers(sample):
        odd_one, cause = _odd_one_by_range(distinct), cause.format("has more and higher numbers than another")
    elif odd_one := _odd_one_by_sharing(distinct, are_integers(sample, ["relation"])):
        cause = cause.format("shares labels with another")
    else:
        odd_one, cause = _odd_one_by_count(sample, distinct), cause.format(f"has {len(middle):,} different labels")
    if odd_one == "tail":
        as_weights = ". If its numbers are weights, pass columns=(0, 1), extra={'weight': 2}"
        has_numbers = _all_match(sample["tail"], NUMBER)
        return f"{cause}. If the relation is in column 2, pass columns=(0, 2, 1){as_weights if has_numbers else ''}"
    if is_numbered and (odd_one or (len(middle) >= _MANY_LABELS and 2 * _n_shared(middle, tails) > len(middle))):
        return "its first column seems to number the rows of an edge list. If so, pass columns=(1, 2)"
    return odd_one and f"{cause}. If the relation is in column 0, pass columns=(1, 0, 2)"


def _odd_one_by_sharing(distinct: Mapping[str, pa.Array], are_numbers: bool) -> str | None:
    """The end that holds no entities, because the middle column shares far more labels with the other end."""
    middle, n_between_ends = distinct["relation"], _n_shared(distinct["head"], distinct["tail"])
    for end, odd_one in _ENDS:
        n_shared, n_odd = _n_shared(middle, distinct[end]), len(distinct[odd_one])
        if are_numbers:  # Small integers are shared by chance.
            is_entities = len(middle) >= 2 * n_odd and 2 * len(middle) >= len(distinct[end])
        else:
            is_entities = len(middle) >= n_odd or (n_shared > 1 and 4 * n_shared > max(len(middle), len(distinct[end])))
        if is_entities and n_shared > 3 * n_between_ends:
            return odd_one
    return None


def _odd_one_by_count(sample: pa.Table, distinct: Mapping[str, pa.Array]) -> str | None:
    """The same for a bipartite graph, in which no columns share labels, but entities still outnumber relations."""
    n_head, n_middle, n_tail = map(len, distinct.values())
    if n_middle < _MANY_LABELS or _n_shared(distinct["head"], distinct["tail"]):
        return None
    has_fractions = _all_match(sample["tail"], NUMBER) and not are_integers(sample, ["tail"])
    if n_middle >= _MANY_TIMES * n_tail or (has_fractions and 2 * n_middle >= n_head):
        return "tail"
    # A few entities with some dozens of properties, each used once, are no misreading.
    is_description = len(sample) < 2 * n_middle < 20 * _MANY_LABELS
    return "head" if n_middle >= _MANY_TIMES * n_head and not is_description else None


def _odd_one_by_range(distinct: Mapping[str, pa.Array]) -> str | None:
    """The same for integers, which all columns share. Relations are fewer than entities, and have lower numbers."""
    highest = {role: pc.max(labels.cast(pa.int64())).as_py() for role, labels in distinct.items()}
    n_middle = len(distinct["relation"])
    for end, odd_one in _ENDS:
        n_odd = len(distinct[odd_one])
        is_least = n_middle >= max(2 * n_odd, _MANY_LABELS) and 2 * highest[odd_one] <= min(
            highest[end], highest["relation"]
        )
        # The top of a sorted file has few and low heads too, but then the relations fall far short of the tails.
        if is_least and (2 * highest["relation"] >= highest[end] or (odd_one == "tail" and n_middle >= 20 * n_odd)):
            return odd_one
    return None


def _source_as_provenance(piece: RowPiece) -> str | None:
    """A column named source, after the relation and the target, may say where a triple is from."""
    names, positions = piece.selection.names, piece.selection.positions
    if "head" not in positions or "tail" not in positions:
        return None
    head, *others = piece.selection.order
    if plain(names[head]) != "source" or head < max(others):
        return None
    unused = [at for at in range(min(others)) if at not in positions.values() and plain(names[at]) not in _INDEX_NAMES]
    if not unused or hinted_roles(names).get(unused[-1]) == "relation":
        return None
    as_read, other = (tuple(names[at] for at in (first, *others)) for first in (head, unused[-1]))
    return (
        f"the column {names[head]!r} would be the head, but it may say where a triple is from. If the head is "
        f"{other[0]!r}, pass columns={other}; if not, columns={as_read}"
    )


def _refuse_closing_dots(piece: RowPiece, sample: pa.Table) -> None:
    is_text = isinstance(piece, DelimitedPiece)
    if (piece.options.format if is_text else piece.options.columns) or not sample["tail"][0].as_py().endswith("."):
        return
    if not _all_match(sample["tail"], r"[\s>]\.$"):
        return
    to_drop, to_keep = "If they just close the rows, remove them", "name the columns with columns="
    if isinstance(piece, DelimitedPiece):
        to_keep = f"pass format={'csv' if piece.dialect.quoting else 'tsv'!r}"
        if sample["head"][0].as_py().startswith(("<", "_:")):
            to_drop = "If this is N-Triples, pass format='ntriples'"
        elif piece.dialect.delimiter == "\t" and all(_all_match(sample[role], r"^\S+( \.)?$") for role in ROLES):
            to_drop = "To leave them out, pass delimiter='whitespace', columns=(0, 1, 2)"
    raise content_error(piece.name, f"the tails all end in dots. {to_drop}. If they are part of the labels, {to_keep}")


def _refuse_other_layout(piece: RowPiece, top: pa.Table, first: RowPiece, relations: pa.Array) -> None:
    """Refuses a file without a header whose columns seem not to be those of `first`, which has `relations`."""
    doubt, positions = None, piece.selection.positions
    if "relation" in positions and _n_shared(top["relation"].combine_chunks(), relations) < 0.85 * len(top):
        n_known = {role: pc.sum(pc.is_in(top[role], relations)).as_py() for role in ROLES}
        likeliest = max(ROLES, key=n_known.__getitem__)
        share = n_known[likeliest] / len(top)
        # Integers can fit by chance, so it takes more of them.
        is_telling = share >= 0.9 and len(top) >= _MANY_LABELS if are_integers(top, [likeliest]) else share > 0.5
        if is_telling and n_known["relation"] < 0.85 * n_known[likeliest]:
            doubt = (
                f"the relations of {first.name!r} are in its column {positions[likeliest]}, not {positions['relation']}"
            )
    if len(piece.selection.names) > len(first.selection.names) and are_row_numbers(top["head"].to_pylist()):
        doubt = f"it has more columns than {first.name!r}, and its heads seem to number the rows"
    if doubt:
        raise content_error(piece.name, f"{doubt}. {_TO_ALIGN}. If they are the same, pass new_relations=True")


def _refuse_foreign_split(part: str, pieces: Sequence[RowPiece], train: Sequence[RowPiece], sample: pa.Table) -> None:
    """Refuses a split that shares no relation with train, unless headers name its columns."""
    if all(piece.selection.has_names for piece in pieces):
        return
    tops = (sample_of(piece, _ROWS_OF_LATER_FILES) for piece in pieces)
    top = next(filter(None, tops), None)
    if top is None or _n_shared(top["relation"].unique(), sample["relation"].unique()):
        return
    its = pa.chunked_array([table["relation"].unique() for table in top_tables(pieces, sys.maxsize)]).unique()
    if not any(_n_shared(table["relation"].unique(), its) for table in top_tables(train, sys.maxsize)):
        raise content_error(
            pieces[0].name,
            f"{part} shares no relation with train: it has {shorten(its[:3].to_pylist())}. {_TO_ALIGN}. If its "
            "relations are meant to be new, pass new_relations=True",
        )


def _refuse_bare_integers(piece: RowPiece, sample: pa.Table) -> None:
    """Integers under a header are labels. Without one, they may be ids that other files of the user's refer to."""
    options, selection = piece.options, piece.selection
    has_types = options.type_columns or options.id_spaces or options.taken_by_node_table is not None
    if options.integers or has_types or selection.has_names:
        return
    if are_integers(sample, [role for role in ROLES if role in selection.positions]):
        raise content_error(
            piece.name,
            "it has only integers, and no header. To keep them as the ids, pass integers='ids'. If they are labels, "
            "which get new ids, pass integers='labels'. If heads and tails are numbered apart, pass their kinds "
            "instead, as in id_spaces=('user', 'item')",
        )


def _n_shared(labels: pa.Array, others: pa.Array) -> int:
    return int(pc.is_in(labels, others).true_count)


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    """The first row mostly settles it."""
    return all(pc.all(pc.match_substring_regex(rows, pattern)).as_py() for rows in (column[:1], column))


def refuse_merged_spaces(pieces: Sequence[Piece], options: FileOptions) -> None:
    """Refuses columns of integers that are named for different kinds of entity, and have a number in common."""
    # With types, an entity that would have two is an error anyway.
    if options.id_spaces is not None or options.type_columns or options.taken_by_node_table is not None:
        return
    named = [piece for piece in row_pieces(pieces) if piece.selection.has_names]
    if not named or not all(role in named[0].selection.positions for role in EDGE_ROLES):
        return
    names = [named[0].selection.names[named[0].selection.positions[role]] for role in EDGE_ROLES]
    kinds = tuple(map(kind_named, names))
    if not all(kinds) or kinds[0] == kinds[1]:
        return
    for n_row in (SAMPLE_ROWS, SEARCH_ROWS):
        tables = list(top_tables(named, n_row))
        heads, tails = (
            pa.chunked_array([chunk for table in tables for chunk in table[role].chunks], pa.large_string()).unique()
            for role in EDGE_ROLES
        )
        if pc.ascii_is_decimal(heads).false_count or pc.ascii_is_decimal(tails).false_count:
            return
        if len(shared := heads.filter(pc.is_in(heads, tails))):
            raise content_error(
                named[0].name,
                f"the columns {names[0]!r} and {names[1]!r} both have the number {shared[0]}. If they number different "
                f"things, pass id_spaces={kinds}. If it is one entity in both, pass id_spaces=False",
            )
