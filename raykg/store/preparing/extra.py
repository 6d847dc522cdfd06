"""Turns the extra columns of an input into numbers, chunk by chunk, by the rules in `raykg.ids.columns`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Dict, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids import columns as column_types
from raykg.ids.arrays import Columns, to_batch
from raykg.ids.columns import ColumnOptions, ColumnSummary, converted, dtype_of, is_labelled, settle, summarise
from raykg.ids.hashing import bits, mix, spread
from raykg.ids.labels import MISSING
from raykg.ids.vocabulary import IdSpace, Vocabulary
from raykg.readers.interface import Input, extra_column
from raykg.store.preparing import numbering
from raykg.store.preparing.exchange import Question, answer, cut
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


class _Run(NamedTuple):
    """One chunk's part of one column, as the reader gave it."""

    values: Parcel
    summary: ColumnSummary
    options: ColumnOptions

    def converted(self, name: str, kind: pa.DataType) -> pa.Array:
        return converted(name, self.values.column("value"), kind, self.options)


RawColumns = Dict[str, _Run]


@dataclass(frozen=True)
class ExtraColumns:
    """The extra columns once their types are settled, and their labels are numbered."""

    chunks: Sequence[RawColumns]
    types: Mapping[str, pa.DataType]
    numbered: Mapping[str, numbering.Numbered]
    """For the columns whose values become ids."""

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """The dtype that each column has in the end."""
        return {name: dtype_of(kind) for name, kind in self.types.items()}

    @property
    def spaces(self) -> dict[str, IdSpace]:
        """The columns' part of a `Vocabulary`."""
        return {extra_column(name): each.space for name, each in self.numbered.items()}

    def collect(self, chunk: int) -> Columns:
        """Returns a chunk's columns as numbers, each under its `extra_column`."""
        columns = {}
        for name, run in self.chunks[chunk].items():
            values = run.converted(name, self.types[name])
            if name in self.numbered:
                ids = np.full(len(values), MISSING, np.int32)
                ids[np.asarray(values.is_valid())] = self.numbered[name].ids.collect(chunk)
                values = ids
            columns[extra_column(name)] = np.asarray(values)
        return columns


def set_aside(folder: Folder, names: Sequence[str], options: ColumnOptions, rows: pa.Table) -> RawColumns:
    """Keeps a chunk's extra columns until every chunk has been seen, since their types depend on all the values."""
    columns = {name: pa.concat_arrays(rows[extra_column(name)].chunks) for name in names}
    summaries = {name: summarise(name, values, options) for name, values in columns.items()}
    return {
        name: _Run(Parcel.of(folder, {"value": values}), summaries[name], options) for name, values in columns.items()
    }


def settle_columns(
    work: Workspace,
    folder: Folder,
    source: Input,
    chunks: Sequence[RawColumns],
    options: ColumnOptions,
    old: Vocabulary | None,
) -> ExtraColumns:
    """Decides each column's type, which is that in `old` if it has labels there, and numbers the labels in `folder`."""
    types, numbered = {}, {}
    for name in source.extra:
        runs = [chunk[name] for chunk in chunks]
        summaries, n_slices = [run.summary for run in runs], work.n_slices(sum(run.values.n_bytes for run in runs))
        kind = types[name] = settle(name, source.name, summaries, options, old and old.column_type(name))
        if column_types.may_merge(summaries, kind):
            title = f"Checking the column {name!r}"
            questions = work.run(f"{title} (1/2)", partial(_ask_by_float, folder, n_slices, name), runs)
            answer(work, f"{title} (2/2)", folder, questions, partial(_check_apart, name, source.name))
        if is_labelled(kind):
            questions = work.run(f"Reading the column {name!r}", partial(_ask, folder, n_slices, name, kind), runs)
            numbered[name] = numbering.number(work, repr(name), folder, questions)
    return ExtraColumns(chunks, types, numbered)


def _ask(folder: Folder, n_slices: int, name: str, kind: pa.DataType, run: _Run) -> Question:
    present = run.converted(name, kind).drop_null().dictionary_encode()
    return numbering.ask(folder, present.dictionary, n_slices, present.indices.to_numpy())


def _ask_by_float(folder: Folder, n_slices: int, name: str, run: _Run) -> Question:
    """Brings the numbers that have the same float64 together, whichever chunks they are in."""
    numbers = column_types.written_numbers(name, run.values.column("value"), run.options)
    slice_of = spread(mix(bits(np.asarray(numbers.cast(pa.float64())))), n_slices)
    return Question.write(folder, *cut(to_batch({"number": numbers}), slice_of, n_slices))


def _check_apart(name: str, source: str, rows: pa.Table) -> NDArray[np.bool_]:
    column_types.check_apart(name, source, rows["number"].combine_chunks())
    return np.ones(len(rows), bool)
