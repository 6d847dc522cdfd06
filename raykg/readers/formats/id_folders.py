"""The folders of OpenKE, LibKGE and DGL-KE: splits of labels or ids, beside maps that give each label an id."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from raykg.readers.files import Entry
from raykg.readers.ids import LabelsAsIds, Limits, are_integers, check_count, id_table, labels_by_id, limits
from raykg.readers.interface import ROLES, TO_SKIP, Ids, Input, Piece, Skipped, blaming, content_error, shorten
from raykg.readers.marks import follow_split_column
from raykg.readers.misreading import refuse_false_triples
from raykg.readers.options import WHITESPACE, FileOptions
from raykg.readers.selection import numbered, roles_by_name
from raykg.readers.splits import find_splits, named_splits
from raykg.readers.tables import check_agreement, first_bad_row, row_pieces, sample_of
from raykg.readers.text.blocks import TextBlock, TextSpan, with_line_feeds
from raykg.readers.text.delimited import open_csv, open_delimited
from raykg.readers.text.dialect import Row, doubt_about_header, likely_delimiter

# Up to 18 digits fit in an int64, from which an id that is too big can be reported as it was written.
_INTEGER = r"-?\d{1,18}"
_GAP = "[ \t]+"
_ID, _LABEL = f"(?P<id>{_INTEGER})", "(?P<label>.*[^ \t])"


def open_id_triples(
    file: Entry, options: FileOptions, ids: Ids, order: tuple[str, ...], has_count: bool
) -> list[Piece]:
    """The pieces of a file whose lines have three ids, with the roles in `order`, below a count if `has_count`."""
    whole = TextSpan(file, options.encoding)
    spans = [whole] if has_count else whole.split()  # Only a reader of all of a file can check its count.
    return [
        IdTriples(file.path, span.n_bytes, span, order, has_count, limits(ids), options.skip_bad_rows) for span in spans
    ]


@dataclass(frozen=True)
class IdTriples(Piece):
    """Lines of three integers, which have the roles in `order`."""

    span: TextSpan
    order: tuple[str, ...]
    has_count: bool
    limits: Limits
    skip_bad_rows: bool

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        n_row = -skipped.rows[self.name]
        for block in _blocks(self.span, self.has_count):
            table = self._read_clean(block.data) or self._read_any(block, skipped)
            n_row += len(table)
            yield table
        _check_count(self.span, self.has_count, n_row + skipped.rows[self.name])

    def _read_clean(self, data: bytes) -> pa.Table | None:
        """The triples of a block that has only good ids, with one space or tab between them. None for any other."""
        with contextlib.suppress(ValueError):
            if not data.translate(None, b"0123456789 \t\n"):
                table = csv.read_csv(
                    pa.BufferReader(data.replace(b"\t", b" ")),
                    csv.ReadOptions(column_names=self.order, block_size=len(data) + 1, use_threads=False),
                    csv.ParseOptions(delimiter=" "),
                    csv.ConvertOptions(column_types=dict.fromkeys(ROLES, pa.int32()), null_values=[]),
                ).select(ROLES)
                if len(table) and all(pc.max(ids).as_py() < end for ids, end in zip(table.columns, self.limits)):
                    return table
        return None

    def _read_any(self, block: TextBlock, skipped: Skipped) -> pa.Table:
        lines, numbers = _lines(block)
        good = pc.match_substring_regex(lines, f"^{_GAP.join([_INTEGER] * 3)}$")
        if good.false_count:
            if not self.skip_bad_rows:
                row = pc.index(good, False).as_py()
                expected = f"expected three integers ({', '.join(self.order)})"
                raise self.span.error(f"{expected}, found {shorten(lines[row].as_py())}. {TO_SKIP}", numbers[row])
            skipped.rows[self.name] += good.false_count
            lines, numbers = lines.filter(good), numbers[good.to_numpy(zero_copy_only=False)]
        ids = pc.ascii_split_whitespace(lines).flatten().cast(pa.int64()).to_numpy().reshape(-1, 3)
        return id_table([ids[:, self.order.index(role)] for role in ROLES], self.limits, self.span.blame(numbers))


@dataclass(frozen=True)
class IdMap:
    """A file whose lines each give an id its label, in the form of `pattern`. Calling it reads the labels by id."""

    span: TextSpan
    has_count: bool
    count: int
    pattern: str

    @classmethod
    def open(cls, file: Entry, options: FileOptions, label_first: bool) -> IdMap:
        """Takes the first form in which the top lines have different ids, starting with the layout's usual one."""
        span = TextSpan(file, options.encoding)
        top = [line.strip(" \t") for line in span.top_lines() if line.strip()]
        has_count = bool(top) and top[0].isdecimal()
        count = _declared_count(span) if has_count else sum(len(_lines(each)[0]) for each in _blocks(span, False))
        with blaming(file.path):
            check_count(count, "labels")
        lines = pa.array(top[has_count:], pa.large_string())

        def fit(pattern: str) -> tuple[bool, int]:
            """If no form gives good ids, reading will say what is wrong in the one that matches most lines."""
            ids = [int(fields["id"]) for fields in pc.extract_regex(lines, pattern).drop_null().to_pylist()]
            return len(set(ids)) == len(lines) and all(0 <= each < count for each in ids), len(ids)

        return cls(span, has_count, count, max(_patterns(label_first, options.delimiter), key=fit))

    def __call__(self) -> pa.LargeStringArray:
        blocks, line_numbers = zip(*map(_lines, _blocks(self.span, self.has_count)))
        lines, blame = pa.chunked_array(blocks), self.span.blame(np.concatenate(line_numbers))
        _check_count(self.span, self.has_count, len(lines))
        is_id_first = self.pattern.startswith(f"^{_ID}")
        if (row := pc.index(pc.match_substring_regex(lines, self.pattern), False).as_py()) >= 0:
            expected = "an id and then its label" if is_id_first else "a label and then its id"
            raise blame(f"expected {expected}, found {shorten(lines[row].as_py())}", row)
        if _GAP in self.pattern:  # Extracting takes a regular expression many times as long as matching.
            parts = pc.ascii_split_whitespace(lines, max_splits=1, reverse=not is_id_first)
            ids, labels = (pc.list_element(parts, int(at)) for at in (not is_id_first, is_id_first))
        else:
            fields = pc.extract_regex(lines, self.pattern)
            ids, labels = pc.struct_field(fields, "id"), pc.struct_field(fields, "label")
        if bad := first_bad_row(pa.table({"label": labels})):
            raise blame(bad[1], bad[0])
        return labels_by_id(ids.cast(pa.int64()).to_numpy(), labels, blame)


def ids_of(entities: IdMap | None, relations: IdMap | None) -> Ids:
    """The counts and labels that the two maps give, where they exist."""
    return Ids(entities.count if entities else None, relations.count if relations else None, entities, relations)


def _patterns(label_first: bool, delimiter: str | None) -> list[str]:
    """The forms that the lines of an id map may have, from the likeliest."""
    characters = ",|;" if delimiter in (None, WHITESPACE) else f"{delimiter},|;"
    gaps = [_GAP, *(f"[ \t]*\\x{ord(character):02x}[ \t]*" for character in characters)]
    orders = [(_LABEL, _ID), (_ID, _LABEL)] if label_first else [(_ID, _LABEL), (_LABEL, _ID)]
    with_more_fields = f"^(?P<label>[^\t]*[^ \t]) *\t{_ID}(?:\t.*)?$"  # Some temporal graphs add an entity's dates.
    return [*(f"^{gap.join(order)}$" for order, gap in itertools.product(orders, gaps)), with_more_fields]


def _declared_count(span: TextSpan) -> int:
    number, line = next(((n, line.strip()) for n, line in enumerate(span.top_lines(), 1) if line.strip()), (1, "0"))
    if not re.fullmatch("[0-9]{1,18}", line):
        raise span.error(f"expected the number of rows that follow, found {shorten(line)}", number)
    return int(line)


def _check_count(span: TextSpan, has_count: bool, n_found: int) -> None:
    if has_count and (declared := _declared_count(span)) != n_found:
        raise span.error(f"the count of rows is wrong: {declared} declared, {n_found} found", 1)


def _blocks(span: TextSpan, has_count: bool) -> Iterator[TextBlock]:
    """The blocks, with line feeds, and with a blank line in place of any count."""
    if has_count:
        _declared_count(span)
    for line, text, _ in span.blocks():
        data = with_line_feeds(text)
        if has_count:
            data, n_removed = re.subn(rb"[0-9]+", b"", data, count=1)
            has_count = not n_removed
        yield TextBlock(line, data)


def _lines(block: TextBlock) -> tuple[pa.Array, NDArray[np.int64]]:
    """The lines that are not blank, without padding; and their numbers."""
    lines = pc.ascii_trim(pc.split_pattern(pa.array([block.data], pa.large_string()), "\n").flatten(), " \t")
    filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
    return lines.take(filled), block.line + filled


# Each order has the positions of the head, the relation and the tail.
_USUAL, _RELATION_LAST = (0, 1, 2), (0, 2, 1)
_ORDERS = (_USUAL, _RELATION_LAST, (1, 0, 2))


def open_mapped(root: Entry, options: FileOptions, entities: IdMap, relations: IdMap) -> Input:
    """The splits in the folder `root`, with the ids of the two maps."""
    if not root.is_folder:
        raise root.error("this gives labels their ids, and has no triples. Pass its folder")
    files, ids = find_splits(root, []), ids_of(entities, relations)
    options = replace(options, format="tsv")  # The maps decide what a label is, so quotes need no guessing.

    are_ids = options.integers == "ids"
    top = next(iter(row_pieces(_open_file(files["train"][0], options))), None) if files["train"] else None
    if top and (sample := sample_of(top)):
        orders = [_USUAL] if options.columns or top.selection.by_name or top.selection.fixed else list(_ORDERS)
        are_ids, order = _reading(top.name, sample, orders, options, entities, relations)
        options = options if order == _USUAL else replace(options, columns=order)

    splits = {part: [piece for file in each for piece in _open_file(file, options)] for part, each in files.items()}
    check_agreement(root.path, [piece for pieces in splits.values() for piece in pieces], options)
    refuse_false_triples(splits)
    splits = follow_split_column(splits)
    for pieces in splits.values():
        pieces[:] = [
            LabelsAsIds(piece.name, piece.n_bytes, piece, limits(ids))
            if are_ids
            else LookedUp(piece.name, piece.n_bytes, piece, entities, relations)
            for piece in pieces
        ]
    return Input(root.path, splits, ids)


@dataclass(frozen=True)
class LookedUp(Piece):
    """The triples of `source`, with the ids that the maps give their labels."""

    source: Piece
    entities: IdMap
    relations: IdMap

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        entities, relations = _distinct_labels(self.entities), _distinct_labels(self.relations)
        maps = ((self.entities, entities), (self.relations, relations), (self.entities, entities))
        # Each look-up hashes its whole map anew, which pays only for at least as many rows.
        for table in _at_least(len(entities), self.source.batches(skipped)):
            ids = [pc.index_in(table[role], labels) for role, (_, labels) in zip(ROLES, maps)]
            for role, found, (id_map, _) in zip(ROLES, ids, maps):
                if found.null_count:
                    label = table[role].filter(found.is_null())[0].as_py()
                    problem = f"the {role} {shorten(label)} is not in {id_map.span.file.name}"
                    advice = "Add it there, or if this row is a header, pass header=True"
                    if pc.index(entities if role == "relation" else relations, label).as_py() >= 0:
                        advice = "It is in the other map, so check that all files have their columns in one order"
                    raise self.source.error_about(role, label, f"{problem}. {advice}")
            yield pa.table([*ids, *table.columns[3:]], table.column_names)


def _open_file(file: Entry, options: FileOptions) -> list[Piece]:
    line = next(filter(str.strip, TextSpan(file, options.encoding).top_lines()), "")
    is_csv, delimiter = file.plain_name.endswith(".csv"), options.delimiter or likely_delimiter(line)
    if options.header is None:
        # Only known names make a header. Any other is caught later, since the maps lack its labels.
        names = [name.strip('" ') for name in line.split(None if delimiter == WHITESPACE else delimiter)]
        if is_csv and names == numbered(len(ROLES)):
            raise file.error(doubt_about_header(Row(1, 1, tuple(names)), "pandas writes it for unnamed columns"), 1)
        has_header = options.names_columns or options.extra_by_name or roles_by_name(names, options)
        options = replace(options, header=bool(has_header))
    return open_csv(file, options) if is_csv else open_delimited(file, replace(options, delimiter=delimiter))


def _reading(
    name: str,
    sample: pa.Table,
    orders: list[tuple[int, int, int]],
    options: FileOptions,
    entities: IdMap,
    relations: IdMap,
) -> tuple[bool, tuple[int, int, int]]:
    """Whether the file `name` holds ids, and which of `orders` its columns have, judged by a `sample` of it."""
    columns, relation_labels = sample.columns, relations()
    n_known = {order: pc.sum(pc.is_in(columns[order[1]], relation_labels)).as_py() for order in orders}
    as_labels = max(orders, key=n_known.__getitem__)
    if options.integers == "labels" or not are_integers(sample):
        return options.integers == "ids", as_labels

    highest, ends = [pc.max(column.cast(pa.int64())).as_py() for column in columns], limits(ids_of(entities, relations))
    as_ids = [order for order in orders if all(highest[at] < end for at, end in zip(order, ends))]
    if not options.integers and n_known[as_labels] == len(sample):
        head, relation, tail = (columns[at] for at in as_labels)
        both_ends = pa.chunked_array(head.chunks + tail.chunks)
        found = [pc.index_in(both_ends, entities()), pc.index_in(relation, relation_labels)]
        if not found[0].null_count:
            if as_ids and [each.cast(pa.large_string()) for each in found] != [both_ends, relation]:
                problem = "its integers fit the maps both as ids and as labels"
                raise content_error(name, f"{problem}. Say which they are with integers='ids' or integers='labels'")
            return False, as_labels
    # DGL-KE's dictionaries go with the usual order. OpenKE's maps are found with either.
    is_usual = _USUAL in as_ids and (_RELATION_LAST not in as_ids or entities.span.file.plain_name.endswith(".dict"))
    if len(as_ids) > 1 and not is_usual:
        problem = f"its ids fit the maps with the relation in column {as_ids[0][1]} and in column {as_ids[1][1]}"
        raise content_error(name, f"{problem}. Say which it is with columns={as_ids[0]} or columns={as_ids[1]}")
    return True, next(iter(as_ids), _USUAL)


def _distinct_labels(id_map: IdMap) -> pa.LargeStringArray:
    labels = id_map()
    counts = pc.value_counts(labels)
    if len(counts) < len(labels):
        label = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise id_map.span.file.error(f"the label {shorten(label)} has more than one id")
    return labels


def _at_least(n_row: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= n_row:
            yield pa.Table.from_batches(held)
            held = []
    if held:
        yield pa.Table.from_batches(held)


OPENKE_SPLITS = ("train2id.txt", "triple2id.txt", "valid2id.txt", "test2id.txt")
OPENKE_MAPS = ("entity2id.txt", "relation2id.txt")
DGLKE_MAPS = ("entities.dict", "entity.dict", "relations.dict", "relation.dict")


def open_openke(root: Entry, options: FileOptions) -> Input:
    """`train2id.txt` and so on each have a count, and then head, tail, relation. Other folders have just the maps."""
    # `triple2id.txt` is the older name of train, but beside splits of text, it lists the triples of them all.
    lists_all = root.find("train.txt", "train.tsv", "train.csv") and not root.find(*OPENKE_SPLITS[2:])
    train = root.find(*OPENKE_SPLITS[: 1 if lists_all else 2])
    if not (train or root.plain_name in OPENKE_SPLITS):
        return open_mapped(root, options, *(_map(root, options, [name], label_first=True) for name in OPENKE_MAPS))
    options.refuse_all_but(["encoding"], "the openke format")
    ids, order = _ids(root, options, OPENKE_MAPS, label_first=True), ("head", "tail", "relation")
    files = named_splits(root, "{}2id.txt", train)
    return Input(
        root.path, {part: open_id_triples(file, options, ids, order, True) for part, file in files.items()}, ids
    )


def open_libkge(root: Entry, options: FileOptions) -> Input:
    """`train.del` and so on each have head, relation, tail as ids. The maps of labels are optional."""
    files = named_splits(root, "{}.del")
    ids = _ids(root, options, ("entity_ids.del", "relation_ids.del"), label_first=False)
    return Input(
        root.path, {part: open_id_triples(file, options, ids, ROLES, False) for part, file in files.items()}, ids
    )


def open_dglke(root: Entry, options: FileOptions) -> Input:
    """Splits of delimited text, beside `entities.dict` and `relations.dict`."""
    entities, relations = (_map(root, options, names, label_first=False) for names in (DGLKE_MAPS[:2], DGLKE_MAPS[2:]))
    return open_mapped(root, options, entities, relations)


def _map(root: Entry, options: FileOptions, names: Sequence[str], label_first: bool) -> IdMap:
    file = root.folder.find(*names)
    if file is None:
        raise root.folder.error(
            f"found no {names[0]} beside the other id map. Add it, or to give up the ids, pass the splits themselves, "
            "as a file, a glob or a dict"
        )
    return IdMap.open(file, options, label_first)


def _ids(root: Entry, options: FileOptions, names: tuple[str, str], label_first: bool) -> Ids:
    """Triples of ids can do without their maps."""
    return ids_of(*(IdMap.open(file, options, label_first) if file else None for file in map(root.folder.find, names)))
