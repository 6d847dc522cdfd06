"""The option `time`. Its column is read like any extra one, but without its missing values, and then becomes ticks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.ids import dates
from raykg.ids.arrays import Columns
from raykg.ids.labels import MISSING
from raykg.ids.times import TIME, UNITS, as_ticks, coarsest_unit, instants_of, ticks_of_dates
from raykg.ids.vocabulary import IdSpace, Vocabulary
from raykg.ingest.chunks import ChunkedGraph, Driver, Kept
from raykg.readers.interface import TO_SKIP, Input, Piece, Skipped, extra_column, shorten
from raykg.readers.options import checked_extra_option

_COLUMN = extra_column(TIME)
_UNKNOWN_DATE = r"^\s*(####-##-##|0000-00-00)"


def extra_with_time(extra: Any, time: str | int) -> dict[str, str | int]:
    """Returns the readers' option `extra` with the column that `time` names."""
    given = None if extra is None else checked_extra_option("extra", extra)
    if TIME in (given or ()):
        raise ValueError("time becomes the extra column 'time', so extra cannot have one of that name too")
    return {**(given or {}), TIME: time}


def without_missing_times(source: Input, skip_bad_rows: bool, has_date_format: bool) -> Input:
    """Makes a row without a time a bad one, before its labels get any ids."""
    splits = {
        split: [_TimedPiece(piece.name, piece.n_bytes, piece, skip_bad_rows, has_date_format) for piece in pieces]
        for split, pieces in source.splits.items()
    }
    return replace(source, splits=splits)


@dataclass(frozen=True, eq=False)
class _TimedPiece(Piece):
    piece: Piece
    skips: bool
    has_date_format: bool

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for batch in self.piece.batches(skipped):
            values = batch[_COLUMN]
            is_missing = values.is_null(nan_is_null=True)
            if values.type in (pa.string(), pa.large_string()):
                is_unknown = pc.match_substring_regex(values, _UNKNOWN_DATE)
                is_missing = pc.or_kleene(dates.is_missing(values), is_unknown)
            if is_missing.true_count and not self.skips:
                text = values.filter(is_missing)[0].as_py()
                found = text if isinstance(text, str) else None
                raise self.piece.error_about(_COLUMN, found, f"the time is missing. {TO_SKIP}")
            if is_missing.true_count:
                skipped.rows[self.name] += is_missing.true_count
                batch = batch.filter(pc.invert(is_missing))
            table = pa.Table.from_batches([batch])
            if self.has_date_format and pa.types.is_integer(values.type):  # As text, 20140302 may fit that format.
                table = table.drop_columns(_COLUMN).append_column(_COLUMN, table[_COLUMN].cast(pa.large_string()))
            yield table


def without_time_ids(old: Vocabulary | None) -> Vocabulary | None:
    """An earlier graph may have given ids to a column called "time". Ticks take no ids."""
    return old and replace(old, spaces={kind: space for kind, space in old.spaces.items() if kind != _COLUMN})


def to_ticks(
    driver: Driver, source: str, graph: ChunkedGraph, name: str, old: Vocabulary | None, date_format: str | None
) -> ChunkedGraph:
    """Makes the extra column `name` the graph's time, in the unit of `old` if that has a time.

    Messages call the input `source`.
    """
    own, column = graph.vocabulary, extra_column(name)
    spaces = dict(own.spaces)
    labels, unit, tables = spaces.pop(column, None), own.time_unit, {}
    subject = f"{source!r}: the time"
    if old is not None and old.has_time:
        if bool(labels or unit) != bool(old.time_unit):
            kinds = ["numbers", "dates"] if old.time_unit else ["dates", "numbers"]
            raise ValueError(
                f"{subject} holds {kinds[0]}, but the vocabulary's holds {kinds[1]}, so the two have no order. "
                "Write them alike. Dates such as 20140302 need date_format='%Y%m%d'"
            )
        unit = old.time_unit
    elif own.has_time:
        return graph
    if labels is not None:
        read = partial(_ticks_by_id, driver, subject, unit, date_format)
        tables["ticks"], unit = driver.run_one("Reading times", read, labels)
    rule = partial(_with_ticks, subject, column, own.time_unit, unit)
    extra = [*(each for each in graph.extra if each != name), TIME]
    vocabulary = replace(own, spaces=spaces, has_time=True, time_unit=unit)
    return replace(graph.rewritten(driver, "Converting times", rule, tables), vocabulary=vocabulary, extra=extra)


def check_time_of_dataset(extra: Sequence[str], has_time: bool, time: str | int) -> None:
    """Refuses a `time` that is no extra column of a dataset that has been read already."""
    if time not in extra:
        raise ValueError(f"time must name one of the dataset's extra columns, {list(extra)}, not {time!r}")
    if time != TIME and (has_time or TIME in extra):
        raise ValueError(f"{time!r} cannot become the column 'time', since the dataset has one of that name already")


def _ticks_by_id(
    driver: Driver, subject: str, unit: str | None, date_format: str | None, labels: IdSpace
) -> tuple[Kept, str]:
    """Returns int64 [id of a distinct value], and the unit: `unit`, or else the coarsest that holds them all."""
    if dates.is_dated(labels.parts[0]().type):
        instants = instants_of(np.asarray(labels.load()))
    else:
        parsed = dates.parse((load() for load in labels.parts), date_format)
        try:
            if not parsed.is_date.all():
                raise ValueError(f"{shorten(parsed.stray or parsed.examples[dates.Reading.MISSING])} is neither")
            instants = parsed.instants()
        except ValueError as error:
            raise ValueError(
                f"{subject} must be numbers or dates, but {error}. To say how dates are written, pass a format such as "
                "date_format='%d/%m/%Y' or date_format='%m/%d/%y'"
            ) from None
    unit = unit or coarsest_unit(instants)
    return driver.keep(ticks_of_dates(subject, instants, unit)), unit


def _with_ticks(
    subject: str, column: str, old_unit: str | None, unit: str | None, rows: Columns, tables: Columns
) -> Columns:
    """`column` holds ids in the table of "ticks", or ticks of `old_unit`, or else plain numbers."""
    values: Any = rows[column]
    if tables and (values == MISSING).any():
        raise ValueError(f"{subject} is missing in some rows; leave those out")
    if tables:
        values = tables["ticks"][values]
    elif old_unit in UNITS:
        values = values.view(f"M8[{old_unit}]")
    elif values.dtype == bool:
        raise ValueError(f"{subject} must be numbers or dates, not bools")
    return {**{name: each for name, each in rows.items() if name != column}, _COLUMN: as_ticks(subject, values, unit)}
