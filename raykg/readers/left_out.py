"""Refuses a folder whose files would be joined wrongly, as folds and subsets are, or left out beside the splits.

Folders also hold descriptions, statistics and node tables, so a file's name does not tell. Its top rows are compared
with the splits' labels instead. If it does hold triples, it is still harmless when the splits have them all.
"""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Callable, Iterable, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.files import Entry
from raykg.readers.formats.id_folders import DGLKE_MAPS, OPENKE_MAPS
from raykg.readers.formats.registry import FILE_FORMATS, file_format_of
from raykg.readers.interface import ROLES, Input, Piece, content_error, shorten
from raykg.readers.misreading import NUMBER
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.selection import EDGE_LABEL, known_header
from raykg.readers.splits import TO_JOIN, bare_number, holds_negatives, splits_named_in
from raykg.readers.tables import as_mark
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.dialect import Dialect, likely_delimiter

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


# Goes through some triples from the top, as tables of text with the columns `ROLES`.
Reading = Callable[[], Iterable[pa.Table]]

_TOP_ROWS, _KNOWN_ROWS, _ROWS_TO_FIND = 1000, 1 << 18, 1 << 17
_FILES_OF_A_SUBFOLDER = 3
# The positions of the head, the relation and the tail. The last two follow a row number.
_ORDERS = ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 3), (1, 3, 2))
_INTEGER = r"^\d+$"


class _Graph(NamedTuple):
    """The splits, spelled either as labels or as ids, and the entities and relations at their tops."""

    read: Reading
    entities: pa.Array
    relations: pa.Array


def refuse_unread_triples(folder: Entry, opened: Input, options: FileOptions) -> None:
    """Raises a ValueError if `folder` has triples that are neither in `opened` nor named as negatives."""
    graphs = None
    for file in _unread_files(folder, opened):
        tops = {reading: top for reading in _readings(file, options) if (top := _top(reading)) is not None}
        if not tops:
            continue
        graphs = _spellings(opened) if graphs is None else graphs
        fitting = [(reading, graph) for graph in graphs for reading, top in tops.items() if _is_triples(top, graph)]
        if fitting and not any(_is_within(reading, graph) for reading, graph in fitting):
            example = list(tops[fitting[0][0]][-1:].to_pylist()[0].values())
            name = file.path[len(folder.path) :].strip("/").split("/")[0]
            raise file.error(
                f"this has triples that no split has, and would be left out; one of its rows is {shorten(example)}. "
                f"To read it, pass a dict with a path for each split, as in {{'train': ..., "
                f"{name.partition('.')[0]!r}: {name!r}}}. To do without it, leave it out of that dict, or move it away"
            )


def _unread_files(folder: Entry, opened: Input) -> Iterator[Entry]:
    """A subfolder counts if the splits are subfolders too, or if it is named like a split."""
    read = {piece.name for pieces in (*opened.splits.values(), opened.node_table or ()) for piece in pieces}
    names = {name[len(folder.path) :].strip("/").split("/")[0] for name in read if name.startswith(folder.path)}
    children = folder.children()
    has_subfolders = any(child.is_folder and child.name in names for child in children)
    for child in children:
        if child.name in names or child.plain_name in OPENKE_MAPS + DGLKE_MAPS or holds_negatives(child.name):
            continue
        if not child.is_folder or has_subfolders or splits_named_in(child.name):
            files = child.files()[:_FILES_OF_A_SUBFOLDER]
            yield from (file for file in files if file.size and not holds_negatives(file.name))


def _readings(file: Entry, options: FileOptions) -> Iterator[Reading]:
    """The ways in which a file might hold triples: as the splits do, or as text with its columns in any usual order."""
    format = None
    try:
        format = file_format_of(file)
        like_splits = replace(options, skip_bad_rows=True, extra=None, type_columns=None)
        yield partial(text_tables, tuple(FILE_FORMATS[format].open(file, like_splits)))
    except ValueError:
        pass
    except ImportError as error:
        raise file.error(f"this may have triples that no split has, but {error}. Or move it away") from None
    if format not in (None, "tsv", "csv"):
        return
    with contextlib.suppress(ValueError):
        span = TextSpan(file, options.encoding)
        line = next(filter(str.strip, reversed(span.top_lines())), "")
        delimiter = WHITESPACE if re.fullmatch(r"[\d\s]+", line) else "\t" if "\t" in line else likely_delimiter(line)
        if delimiter is None:
            return
        dialect = Dialect(" ", False, in_runs=True) if delimiter == WHITESPACE else Dialect(delimiter, format == "csv")
        top = list(itertools.islice(dialect.top_rows(span), 100))
        # Prose, and lists such as OpenKE's type constraints, have rows of all widths. A count may be on top.
        for width, n_row in Counter(row.n_filled for row in top[1:] or top).most_common(1):
            if 5 * n_row >= 4 * (len(top) - 1):
                header = known_header(top[0].fields, ROLES)
                orders = [tuple(header.values())] if header else [each for each in _ORDERS if max(each) < width]
                yield from (partial(_columns, span, dialect, order) for order in orders)


def _columns(span: TextSpan, dialect: Dialect, order: Sequence[int]) -> Iterator[pa.Table]:
    for rows in map(dialect.rows, dialect.blocks(span)):
        yield pa.table([rows.column(at) for at in order], ROLES).filter(rows.n_filled() > max(order))


def _top(reading: Reading) -> pa.Table | None:
    """None if the file cannot be read in this way."""
    with contextlib.suppress(ValueError):
        if tables := list(filter(len, first_rows(reading(), _TOP_ROWS))):
            return pa.concat_tables(tables)
    return None


def _spellings(opened: Input) -> list[_Graph]:
    """The splits as they are read, and if those are ids that have labels, as the labels too."""
    pieces = [piece for split in opened.splits.values() for piece in split]
    tops = [table for split in opened.splits.values() for table in first_rows(text_tables(split), _KNOWN_ROWS)]
    if not tops:
        return []
    heads, relations, tails = pa.concat_tables(tops).columns
    as_read = _Graph(
        partial(text_tables, pieces), pa.chunked_array(heads.chunks + tails.chunks).unique(), relations.unique()
    )
    ids = opened.ids
    if not (ids and ids.entity_labels and ids.relation_labels):
        return [as_read]
    labels = ids.entity_labels(), ids.relation_labels()
    every_id = pa.array(np.arange(len(labels[1]))).cast(pa.large_string())
    return [as_read._replace(relations=every_id), _Graph(partial(_labelled, pieces, *labels), *labels)]


def _labelled(pieces: Sequence[Piece], entities: pa.Array, relations: pa.Array) -> Iterator[pa.Table]:
    for batch in (batch for piece in pieces for batch in piece.batches()):
        yield pa.table([each.take(batch[role]) for role, each in zip(ROLES, (entities, relations, entities))], ROLES)


def _is_triples(top: pa.Table, graph: _Graph) -> bool:
    """Whether some rows are triples, judged by what they share with the graph and with each other."""
    head, relation, tail = top.columns
    heads, tails = (_share(pc.is_in(end, graph.entities)) for end in (head, tail))
    relations, heads_repeat = _share(pc.is_in(relation, graph.relations)), len(head.unique()) < len(top)
    are_integers = _share(pc.match_substring_regex(pa.chunked_array(head.chunks + tail.chunks), _INTEGER)) > 0.9
    if _share(pc.equal(head, tail)) > 0.5:  # such as an id, and a name that is the same
        return False
    if relation.unique().to_pylist() == [EDGE_LABEL]:  # Two columns may be anything, unless the graph has two as well.
        return relations == 1 and min(heads, tails) > 0.5 and (heads_repeat or not are_integers)
    has_integer_relations = _share(pc.match_substring_regex(relation, _INTEGER)) > 0.5
    if are_integers and has_integer_relations:  # One row of them is more likely to be counts.
        return len(top) > 1 and relations > 0.9
    has_few_relations = 2 * len(relation.unique()) <= len(top)
    if relations >= 0.5 and not has_integer_relations:
        return has_few_relations or max(heads, tails) > 0  # Otherwise it is a table of the relations.
    if min(heads, tails) > 0.5:
        return relations >= 0.5 or _share(pc.match_substring_regex(relation, NUMBER)) < 0.5  # or else, scores
    hangs_together = (
        _share(pc.is_in(tail, head.unique())) > 0.2 and _share(pc.match_substring_regex(tail, NUMBER)) < 0.5
    )
    return has_few_relations and heads_repeat and (heads > 0.5 or hangs_together)


def _is_within(reading: Reading, graph: _Graph) -> bool:
    """Whether the splits have all of a file's triples. Of a long file, an evenly spread sample is looked for."""
    rows, step = pa.schema(dict.fromkeys(ROLES, pa.large_string())).empty_table(), 1
    for table in reading():
        rows = pa.concat_tables([rows, table.take(np.arange(0, len(table), step))])
        while len(rows) > _ROWS_TO_FIND:
            rows, step = rows.take(np.arange(0, len(rows), 2)), 2 * step
    has_header = len(rows) > 1 and not pc.is_in(rows["relation"][:1], graph.relations)[0].as_py()
    missing = row_keys(rows[int(has_header) :]).unique()
    for table in graph.read():
        keys = row_keys(table)
        missing = missing.filter(pc.invert(pc.is_in(missing, keys.filter(pc.is_in(keys, missing)).unique())))
        if not len(missing):
            return True
    return False


def _share(is_true: pa.ChunkedArray) -> float:
    return float(pc.sum(is_true).as_py() / len(is_true))
