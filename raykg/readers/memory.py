"""Data in memory. pandas, Ray Data and PyKEEN are optional, so their objects are recognised without importing them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.readers.columns import numbered, pick
from raykg.readers.ids import Limits, id_table, limits
from raykg.readers.interface import Ids, Piece, Skipped, row_runs
from raykg.readers.messages import blame_rows, blaming
from raykg.readers.options import Options
from raykg.readers.tables import TablePiece, labels_and_extra, with_extra


def open_data(name: str, data: Any, options: Options) -> list[Piece]:
    """The pieces of one table or array, which messages call `name`."""
    if _is(data, "ray.data", "Dataset"):
        return _ray_blocks(name, data, options)
    if is_factory(data):
        return _id_arrays(name, data.mapped_triples.cpu().numpy(), options, limits(ids_of_factory(data)))
    if _is(data, "pandas", "DataFrame"):
        return _tables(name, [column for _, column in data.items()], list(map(str, data.columns)), options)
    if isinstance(data, (pa.Table, pa.RecordBatch, pa.RecordBatchReader)):
        table = pa.table(data)
        return _tables(name, table.columns, table.column_names, options)
    if not (isinstance(data, np.ndarray) or _is(data, "torch", "Tensor")):
        raise TypeError(
            f"{name} must be a path, a dict, a NumPy array, an Arrow table, a pandas DataFrame, a Ray Dataset or a "
            f"PyKEEN TriplesFactory, not {type(data).__name__}"
        )
    array = np.asarray(data)
    if array.ndim != 2:
        raise ValueError(f"{name} must have a row for each triple, but its shape is {list(array.shape)}")
    if array.dtype.kind in "iu":
        return _id_arrays(name, array, options, limits(Ids()))
    return _tables(name, list(array.T), numbered(array.shape[1]), options)


def is_factory(data: Any) -> bool:
    return _is(data, "pykeen.triples", "CoreTriplesFactory")


def ids_of_factory(factory: Any) -> Ids:
    # With inverse triples, `num_relations` counts the inverses too, but `mapped_triples` has none.
    counts = (factory.num_entities, factory.real_num_relations)
    if not hasattr(factory, "entity_id_to_label"):
        return Ids(*counts)
    labellings = (factory.entity_id_to_label, factory.relation_id_to_label)
    entities, relations = (partial(_labels, labels, count) for labels, count in zip(labellings, counts))
    return Ids(*counts, entities, relations)


def factories_agree(one: Any, other: Any) -> bool:
    names = ("num_entities", "real_num_relations", "entity_to_id", "relation_to_id")
    return all(getattr(one, name, None) == getattr(other, name, None) for name in names)


@dataclass(frozen=True, eq=False)
class MemoryTable(TablePiece):
    table: pa.Table

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        yield self.table.columns


@dataclass(frozen=True)
class RayBlock(TablePiece):
    """A block in Ray's object store. Only Ray can pickle it."""

    block: Any

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        import ray

        table = ray.get(self.block)
        if len(table):  # An empty block may have no columns at all.
            with blaming(self.name):
                positions = pick(table.column_names, self.options)
            yield [table.column(position) for position in positions]


@dataclass(frozen=True, eq=False)
class IdArray(Piece):
    has_ids = True

    first_row: int
    columns: Sequence[NDArray[Any]]
    limits: Limits
    extra_columns: tuple[str, ...]

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        table = id_table(self.columns, self.limits, blame_rows(self.name, self.first_row))
        yield with_extra(table, self.extra_columns, self.columns[3:])


def _is(data: Any, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], kind))


def _id_arrays(name: str, array: NDArray[Any], options: Options, ends: Limits) -> list[Piece]:
    with blaming(name):
        positions = pick(numbered(array.shape[1]), options)
    parts = {run.start: array[run.start : run.stop] for run in row_runs(len(array), array.nbytes) if run}
    return [
        IdArray(name, part.nbytes, start, [part[:, at] for at in positions], ends, options.extra_columns)
        for start, part in parts.items()
    ]


def _tables(name: str, columns: Sequence[Any], names: Sequence[str], options: Options) -> list[Piece]:
    with blaming(name):
        table = labels_and_extra([columns[at] for at in pick(names, options)], options)
    runs = row_runs(len(table), table.nbytes)
    # A slice would pickle with all the bytes of its table.
    parts = [table] if len(runs) == 1 else [table.take(np.arange(run.start, run.stop)) for run in runs]
    return [MemoryTable(name, part.nbytes, options, run.start, part) for run, part in zip(runs, parts) if run]


def _ray_blocks(name: str, dataset: Any, options: Options) -> list[Piece]:
    # By default, Ray Data hands out blocks in the order in which they happen to be finished.
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        materialized = dataset.materialize()
        blocks = materialized.to_arrow_refs()
    finally:
        execution.preserve_order = before
    size = (materialized.size_bytes() or 0) // max(len(blocks), 1)
    return [RayBlock(f"{name}, block {number}", size, options, 0, block) for number, block in enumerate(blocks, 1)]


def _labels(by_id: dict[int, str], count: int) -> pa.LargeStringArray:
    if sorted(by_id) != list(range(count)):
        raise ValueError(f"a TriplesFactory must have a label for each of its {count} ids, and no other")
    return pa.array([by_id[number] for number in range(count)], pa.large_string())
