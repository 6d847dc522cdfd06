"""Gives the columns of text that hold dates their ids in order of time.

Such a column is first numbered like any other text. So one task reads only its distinct values, and holds a few
integers for each. A table then takes each spelling's id to its instant's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids import dates
from raykg.ids.arrays import Columns
from raykg.ids.columns import ColumnOptions
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import IdSpace, Vocabulary
from raykg.ingest.chunks import ChunkedGraph, Driver, Kept
from raykg.readers.interface import extra_column, shorten

_LABELS_IN_A_PART = 1 << 20
_ISO = r"^[+-]?\d{4,}-\d\d-\d\d(T|$)"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class Dated(NamedTuple):
    """A column of dates, numbered by instant."""

    own: IdSpace
    table: NDArray[np.int32]
    """[id of a spelling]: the id in `own`, or `MISSING`."""
    old: IdSpace | None
    """The earlier graph's ids, with their dates written like those in `own`, so that equal instants match."""


def dated_columns(
    source: str | None, names: Sequence[str], own: Vocabulary, old: Vocabulary | None, options: ColumnOptions
) -> dict[str, Dated]:
    """Returns, under its `extra_column`, each of the named columns that has dates as text.

    Args:
        source: What to call the input in messages. None for a dataset that has been read already: its values stay as
            they are, except for dates that can be read and are to be matched with those of `old`.
        names: The extra columns.
        own: The input's ids, with one for each spelling.
        old: An earlier graph's ids, or None.
        options: How to read text.

    Raises:
        ValueError: A column is mostly dates, but has other text too, or dates that could mean two things.
    """
    found = {}
    for name in names if options.date_format is not False else ():
        column = extra_column(name)
        earlier = old.spaces.get(column) if old else None
        if name in options.text_columns or not (source or earlier) or own.column_type(name) != pa.large_string():
            continue
        try:
            dated = _dated(own.spaces[column], earlier, options.date_format or None)
        except ValueError as error:
            if source is None:
                continue
            raise ValueError(
                f"{source!r}: the extra column {name!r} has dates, but {error}. To say how they are written, pass a "
                "format such as date_format='%d/%m/%Y' or date_format='%m/%d/%y'. To keep them as text, pass "
                "date_format=False"
            ) from None
        if dated:
            found[column] = dated
    return found


def number_dates(
    driver: Driver, source: str | None, graph: ChunkedGraph, old: Vocabulary | None, options: ColumnOptions
) -> tuple[ChunkedGraph, Vocabulary | None]:
    """Numbers a graph's dates by instant, and returns `old` with its dates written alike. See `dated_columns`."""
    names = [name for name in graph.extra if extra_column(name) in graph.vocabulary.spaces]
    if not names:
        return graph, old
    read = partial(_read_dates, driver, source, graph.vocabulary, old, options)
    own, old, tables = driver.run_one("Reading dates", read, names)
    graph = replace(graph, vocabulary=own)
    return graph.rewritten(driver, "Numbering dates", by_instant, tables) if tables else graph, old


def _read_dates(
    driver: Driver,
    source: str | None,
    own: Vocabulary,
    old: Vocabulary | None,
    options: ColumnOptions,
    names: Sequence[str],
) -> tuple[Vocabulary, Vocabulary | None, dict[str, Kept]]:
    """Returns both vocabularies with the new ids, and the tables of those columns whose ids change."""

    def with_space(vocabulary: Vocabulary, column: str, space: IdSpace) -> Vocabulary:
        kept = IdSpace(space.size, [driver.keep(load()) for load in space.parts])
        return replace(vocabulary, spaces={**vocabulary.spaces, column: kept})

    tables = {}
    for column, dated in dated_columns(source, names, own, old, options).items():
        own = with_space(own, column, dated.own)
        if old and dated.old:
            old = with_space(old, column, dated.old)
        if not np.array_equal(dated.table, np.arange(len(dated.table))):
            tables[column] = driver.keep(dated.table)
    return own, old, tables


def by_instant(rows: Columns, tables: Columns) -> Columns:
    """Returns the columns of some triples, given the `Dated.table` of each that has dates."""
    return {**rows, **{name: np.append(table, np.int32(MISSING))[rows[name]] for name, table in tables.items()}}


def _dated(own: IdSpace, old: IdSpace | None, date_format: str | None) -> Dated | None:
    parsed, before = _parse(own, date_format), old and _parse_earlier(old, date_format)
    # A column stays what it was in the earlier graph, if it had any value there.
    if not (before if before and before.readings.any() else parsed).are_dates:
        return None
    if parsed.stray is not None:
        raise ValueError(f"{shorten(parsed.stray)} cannot be read as one. If it is a missing value, leave it empty")
    instants = parsed.instants(before and before.day_first).take(parsed.is_date)
    order = np.lexsort(instants[::-1])
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(instants.seconds[order]) != 0) | (np.diff(instants.nanoseconds[order]) != 0)
    table = np.full(own.size, MISSING, np.int32)
    table[np.flatnonzero(parsed.is_date)[order]] = is_first.cumsum() - 1
    distinct = instants.take(order[is_first])

    if old is None or before is None:
        return Dated(_space(distinct, partial(dates.Instants.iso, digits=distinct.digits)), table, None)
    if dates.is_dated(kind := old.parts[0]().type):
        _typed(kind, distinct)  # which fails now, and not when the labels are loaded
        return Dated(_space(distinct, partial(_typed, kind)), table, None)
    if (unreadable := before.examples.get(dates.Reading.UNREADABLE)) and not before.is_date.any():
        raise ValueError(f"the vocabulary's {shorten(unreadable)} cannot be read as one")
    earlier = before.instants(parsed.day_first)
    digits = max(distinct.digits, earlier.digits)
    ends = np.cumsum([len(load()) for load in old.parts])
    runs = map(slice, [0, *ends], ends)
    parts = [
        partial(_respelled, load, earlier.take(run), before.is_date[run], digits) for load, run in zip(old.parts, runs)
    ]
    return Dated(_space(distinct, partial(dates.Instants.iso, digits=digits)), table, IdSpace(old.size, parts))


def _parse(space: IdSpace, date_format: str | None) -> dates.ParsedDates:
    return dates.parse((load() for load in space.parts), date_format)


def _parse_earlier(old: IdSpace, date_format: str | None) -> dates.ParsedDates:
    """An earlier graph has ISO text, or else dates as they were written, which need not be as the input writes them."""
    if date_format and any(pc.match_substring_regex(dates.as_written(load()), _ISO).false_count for load in old.parts):
        parsed = _parse(old, date_format)
        if dates.Reading.UNREADABLE not in parsed.examples:
            return parsed
    return _parse(old, None)


def _space(instants: dates.Instants, write: Callable[[dates.Instants], pa.Array]) -> IdSpace:
    size = len(instants.seconds)
    starts = range(0, size or 1, _LABELS_IN_A_PART)
    return IdSpace(size, [partial(write, instants.take(slice(at, at + _LABELS_IN_A_PART))) for at in starts])


def _respelled(
    load: Callable[[], pa.Array], instants: dates.Instants, is_date: NDArray[np.bool_], digits: int
) -> pa.Array:
    return pc.if_else(is_date, instants.iso(digits), load())


def _typed(kind: pa.DataType, instants: dates.Instants) -> pa.Array:
    """Returns the instants as dates or timestamps, for a vocabulary that has those."""
    per_second = _TICKS_PER_SECOND[kind.unit] if pa.types.is_timestamp(kind) else 1
    ticks, rest = np.divmod(instants.nanoseconds, 10**9 // per_second)
    is_lost = (rest if pa.types.is_timestamp(kind) else rest + instants.seconds % dates.DAY) != 0
    is_lost |= np.abs(instants.seconds) >= 2**63 // per_second - 1
    if is_lost.any():
        example = instants.take(is_lost).iso(instants.digits)[0].as_py()
        raise ValueError(f"the vocabulary has them as {kind}, which cannot hold {example}")
    if pa.types.is_timestamp(kind):
        return pa.array(instants.seconds * per_second + ticks).cast(kind)
    return pa.array((instants.seconds // dates.DAY).astype("M8[D]")).cast(kind)
