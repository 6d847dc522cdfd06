"""Reads an input in chunks, and numbers it by itself: as if there were no earlier graph, and with dates as text.

The first pass reads each chunk and sets its labels and columns aside, since ids and column types depend on all the
rows. Once those are settled, a second pass turns each chunk into numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.ids import columns as column_types
from raykg.ids.arguments import CANDIDATE_COLUMNS, checked_candidates
from raykg.ids.arrays import Columns
from raykg.ids.columns import ColumnOptions, ColumnSummary
from raykg.ids.hashing import bits, mix
from raykg.ids.labels import MISSING
from raykg.ids.numbering import hash_of_label
from raykg.ids.vocabulary import ENTITIES, RELATIONS, EntityTypes, IdSpace, Vocabulary, constant
from raykg.ingest.chunks import (
    WORKING_BYTES_PER_ROW,
    Chunk,
    ChunkedGraph,
    Driver,
    Kept,
    Numbered,
    RowValues,
    T,
    joined,
    regrouped,
    without_shared,
)
from raykg.readers.interface import NODE_ROLES, ROLES, Input, Piece, Skipped, extra_column
from raykg.readers.text.small_files import batches_of


class ColumnRun(NamedTuple):
    """One chunk's part of an extra column, as the reader gave it, but with each text or date just once."""

    load: Kept
    load_uses: Kept | None
    """Loads each row's place among the values, unless there is a value for each row."""
    n_bytes: int
    summary: ColumnSummary

    @classmethod
    def of(cls, driver: Driver, name: str, values: pa.Array | pa.ChunkedArray, options: ColumnOptions) -> ColumnRun:
        """Looks at the values, and keeps them."""
        values, uses = column_types.each_once(name, values, options)
        summary = column_types.summarise(values, uses, options)
        return cls(driver.keep(values), None if uses is None else driver.keep(uses), values.nbytes, summary)


class SettledColumn(NamedTuple):
    """An extra column whose type is known, and whose values have ids if they are no numbers."""

    name: str
    runs: Sequence[ColumnRun]
    type: pa.DataType
    options: ColumnOptions
    numbered: Numbered | None = None

    def converted(self, place: int) -> pa.Array:
        """Loads one chunk's values in the column's type."""
        return column_types.converted(self.name, self.runs[place].load(), self.type, self.options)

    def numbers(self, place: int) -> NDArray[Any]:
        """Loads a number or an id for each row of one chunk."""
        values, load_uses = self.converted(place), self.runs[place].load_uses
        if self.numbered is None:
            numbers = np.asarray(values)
        else:
            numbers = np.full(len(values), MISSING, np.int32)
            numbers[np.asarray(values.is_valid())] = self.numbered.ids(place)
        return numbers.take(load_uses()) if load_uses else numbers


class _ReadChunk(NamedTuple):
    """What the first pass sets aside. It has either `triples` and `highest_ids`, or the three kinds of buckets."""

    columns: dict[str, ColumnRun]
    triples: Chunk | None = None
    highest_ids: tuple[int, int] = (0, 0)
    """Of an entity, and of a relation."""
    entities: Any = None
    """The heads, then the tails."""
    relations: Any = None
    types: Any = None


def read_input(
    driver: Driver, source: Input, options: ColumnOptions, old: Vocabulary | None, isolated: Sequence[Kept] = ()
) -> ChunkedGraph:
    """If the graph is to take the ids of `old`, its columns take the same types, and its entities may lack a type.

    The labels that `isolated` loads become entities too, unless the input brings its own ids.
    """
    skipped, by_split = Skipped(), {}
    n_bytes = sum(piece.n_bytes for pieces in source.splits.values() for piece in pieces)
    set_aside = partial(_set_aside, driver, source.ids is not None, source.type_columns, source.extra, options, n_bytes)
    for split, pieces in source.splits.items():
        by_split[split] = read_pieces(driver, f"Reading {split}", pieces, skipped, set_aside)
        if split == "train" and not by_split[split]:
            raise source.no_training_triples(skipped)
    chunks = [chunk for its_chunks in by_split.values() for chunk in its_chunks]

    columns = [
        settle_column(driver, source.name, name, [chunk.columns[name] for chunk in chunks], options, old)
        for name in source.extra
    ]
    if source.ids is None:
        types = [chunk.types for chunk in chunks] if source.type_columns else None
        if source.node_table is not None:
            deal = partial(_deal_types, driver, n_bytes)
            types = read_pieces(driver, "Reading types", source.node_table, skipped, deal)
        dealt = [chunk.entities for chunk in chunks]
        if isolated:
            dealt += driver.run("Reading isolated entities", partial(_deal_isolated, driver, n_bytes), isolated)
        entities = driver.number(ENTITIES, dealt, types, old is not None)
        relations = driver.number(RELATIONS, [chunk.relations for chunk in chunks])
        spaces, offsets = {ENTITIES: entities.space, RELATIONS: relations.space}, entities.type_offsets
        encode = partial(_encode, driver, partial(_triples_of_labels, entities.ids, relations.ids), columns)
        encoded = driver.run("Encoding", encode, range(len(chunks)))
    else:
        ids, (n_entity, n_relation) = source.ids, (np.max([chunk.highest_ids for chunk in chunks], 0) + 1).tolist()
        spaces = {
            ENTITIES: IdSpace(ids.n_entity or n_entity, [ids.entity_labels] if ids.entity_labels else []),
            RELATIONS: IdSpace(ids.n_relation or n_relation, [ids.relation_labels] if ids.relation_labels else []),
        }
        offsets, encoded = dict(ids.type_offsets or {}) or None, [c.triples for c in chunks if c.triples]
        if columns:
            encode = partial(_encode, driver, partial(_triples_of_ids, encoded), columns)
            encoded = driver.run("Encoding", encode, range(len(chunks)))
    spaces.update({extra_column(each.name): each.numbered.space for each in columns if each.numbered})

    no_rows = {"triples": np.empty((0, 3), np.int32)}
    no_rows.update({extra_column(each.name): np.empty(0, column_types.dtype_of(each.type)) for each in columns})
    splits = {split: its_chunks or [Chunk.of(no_rows)] for split, its_chunks in regrouped(encoded, by_split).items()}
    vocabulary = Vocabulary(spaces, constant(EntityTypes.of_ranges(offsets)))
    return _with_candidates(driver, ChunkedGraph(vocabulary, source.extra, splits, skipped=skipped), source)


def read_relations(driver: Driver, pieces: Sequence[Piece], are_ids: bool) -> IdSpace:
    """Returns the relations that `read_input` would find in some pieces."""
    n_bytes = sum(piece.n_bytes for piece in pieces)
    found = read_pieces(driver, "Reading relations", pieces, Skipped(), partial(_relations, driver, are_ids, n_bytes))
    if not found:
        raise ValueError("the folder's training graph has no triples, so there are no relations to share")
    return IdSpace(max(found) + 1) if are_ids else driver.number(RELATIONS, found).space


def _relations(driver: Driver, are_ids: bool, n_bytes: int, rows: pa.Table) -> Any:
    relations = rows["relation"]
    return int(relations.to_numpy().max()) if are_ids else driver.labels_to_buckets(RELATIONS, relations, n_bytes)


def read_pieces(
    driver: Driver, title: str, pieces: Sequence[Piece], skipped: Skipped, function: Callable[[pa.Table], T]
) -> list[T]:
    """Returns `function` of each chunk of some pieces, in order. What reading leaves out is added to `skipped`."""
    groups = driver.grouped(pieces, lambda piece: piece.n_bytes)
    chunks = []
    for results, left_out in driver.run(title, partial(_read, driver.task_bytes, function), groups):
        chunks += results
        skipped.update(left_out)
    return chunks


def _read(n_bytes: int, function: Callable[[pa.Table], T], pieces: Sequence[Piece]) -> tuple[list[T], Skipped]:
    skipped = Skipped()
    return list(map(function, _in_chunks(batches_of(pieces, skipped), n_bytes))), skipped


def _in_chunks(batches: Iterable[pa.RecordBatch], n_bytes: int) -> Iterator[pa.Table]:
    """The same rows, in tables that take about `n_bytes` to work on. None is empty."""
    held: list[pa.RecordBatch] = []
    room = n_bytes
    for batch in filter(len, batches):
        if held and batch.schema != held[0].schema:  # as an extra column's type may, from file to file
            yield pa.Table.from_batches(held)
            held, room = [], n_bytes
        row_bytes = batch.nbytes // len(batch) + WORKING_BYTES_PER_ROW
        while len(batch):
            held.append(batch.slice(0, room // row_bytes + 1))
            batch, room = batch.slice(len(held[-1])), room - len(held[-1]) * row_bytes
            if room <= 0:
                yield pa.Table.from_batches(held)
                held, room = [], n_bytes
    if held:
        yield pa.Table.from_batches(held)


def _set_aside(
    driver: Driver,
    has_ids: bool,
    has_types: bool,
    extra: Sequence[str],
    options: ColumnOptions,
    n_bytes: int,
    rows: pa.Table,
) -> _ReadChunk:
    columns = {name: ColumnRun.of(driver, name, rows[extra_column(name)], options) for name in extra}
    if has_ids:
        heads, relations, tails = (rows[role].to_numpy() for role in ROLES)
        highest = int(max(heads.max(), tails.max())), int(relations.max())
        return _ReadChunk(columns, driver.keep_chunk({"triples": np.column_stack([heads, relations, tails])}), highest)
    entities = pa.chunked_array(rows["head"].chunks + rows["tail"].chunks)
    if has_types:
        names = pa.chunked_array(rows["head_type"].chunks + rows["tail_type"].chunks)
        dealt, types = driver.typed_to_buckets(entities, names, n_bytes)
    else:
        dealt, types = driver.labels_to_buckets(ENTITIES, entities, n_bytes), None
    dealt_relations = driver.labels_to_buckets(RELATIONS, rows["relation"], n_bytes)
    return _ReadChunk(columns, entities=dealt, relations=dealt_relations, types=types)


def _deal_isolated(driver: Driver, n_bytes: int, load_labels: Kept) -> Any:
    return driver.labels_to_buckets(ENTITIES, pa.chunked_array([load_labels()]), n_bytes)


def _deal_types(driver: Driver, n_bytes: int, nodes: pa.Table) -> Any:
    return driver.to_buckets(nodes.select(NODE_ROLES), hash_of_label, n_bytes)


def settle_column(
    driver: Driver, source: str, name: str, runs: Sequence[ColumnRun], options: ColumnOptions, old: Vocabulary | None
) -> SettledColumn:
    """Decides a column's type by the rules in `raykg.ids.columns`. Messages call the input `source`."""
    summaries, n_bytes = [run.summary for run in runs], sum(run.n_bytes for run in runs)
    kind = column_types.settle(name, source, summaries, options, old and old.column_type(name))
    column = SettledColumn(name, runs, kind, options)
    if column_types.may_merge(summaries, kind):
        numbers_of, check = partial(_written_numbers, options), partial(_check_apart, name, source)
        driver.across_chunks(f"Checking the column {name!r}", runs, numbers_of, _hash_of_float, check, n_bytes)
    if not column_types.is_labelled(kind):
        return column
    dealt = driver.run(f"Reading the column {name!r}", partial(_deal_values, driver, column, n_bytes), range(len(runs)))
    return column._replace(numbered=driver.number(repr(name), dealt))


def _written_numbers(options: ColumnOptions, run: ColumnRun) -> pa.Table:
    return pa.table({"number": column_types.written_numbers(run.load(), options)})


def _hash_of_float(rows: pa.RecordBatch) -> NDArray[np.uint64]:
    return mix(bits(np.asarray(rows["number"].cast(pa.float64()))))


def _check_apart(name: str, source: str, rows: pa.Table) -> NDArray[np.bool_]:
    column_types.check_apart(name, source, rows["number"].combine_chunks())
    return np.ones(len(rows), bool)


def _deal_values(driver: Driver, column: SettledColumn, n_bytes: int, place: int) -> Any:
    values = pa.chunked_array([column.converted(place).drop_null()])
    return driver.labels_to_buckets(repr(column.name), values, n_bytes)


def _triples_of_labels(entities: RowValues, relations: RowValues, place: int) -> NDArray[np.int32]:
    heads, tails = entities(place).reshape(2, -1)
    return np.column_stack([heads, relations(place), tails])


def _triples_of_ids(chunks: Sequence[Chunk], place: int) -> NDArray[np.int32]:
    return chunks[place].load()["triples"]


def _encode(driver: Driver, triples: RowValues, columns: Sequence[SettledColumn], place: int) -> Chunk:
    numbers = {extra_column(column.name): column.numbers(place) for column in columns}
    return driver.keep_chunk({"triples": triples(place), **numbers})


def _with_candidates(driver: Driver, graph: ChunkedGraph, source: Input) -> ChunkedGraph:
    sides = dict(zip(CANDIDATE_COLUMNS, (source.ids.neg_heads, source.ids.neg_tails))) if source.ids else {}
    splits, shared = dict(graph.splits), {}
    for split, chunks in graph.splits.items():
        if loaders := {side: by_split[split] for side, by_split in sides.items() if split in by_split}:
            add = partial(_add_candidates, driver, split, chunks, graph.counts[0])
            splits[split], shared[split] = driver.run_one(f"Reading candidates of {split}", add, loaders)
    return replace(graph.with_chunks(splits), shared_candidates=shared, has_candidates=bool(shared))


def _add_candidates(
    driver: Driver, split: str, chunks: Sequence[Chunk], n_entity: int, loaders: Mapping[str, Kept]
) -> tuple[list[Chunk], Columns]:
    """Returns new chunks that also have each triple's candidates, and the candidates that all the triples share."""
    rows = dict(joined(chunks))
    for side, load in loaders.items():
        rows[side] = checked_candidates(f"{side}[{split!r}]", load(), len(rows["triples"]), "triples", n_entity)
    own, shared = without_shared(rows)
    return driver.keep_rows(own), shared
