"""Checks on the extra columns that `KGDataset` is given as arrays."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.ids.arguments import by_split, checked_name, named
from raykg.ids.columns import ColumnOptions
from raykg.ids.labels import MISSING, ColumnLabels, Labels
from raykg.ids.vocabulary import Vocabulary, constant
from raykg.ingest.date_columns import by_instant, dated_columns
from raykg.ingest.in_memory import MemoryDriver
from raykg.ingest.reading import ColumnRun, settle_column
from raykg.readers.interface import extra_column
from raykg.readers.tables import as_extra


def checked_extra(
    extra: Mapping[str, Mapping[str, Any]], extra_dict: Mapping[str, Iterable[Any]], sizes: Mapping[str, int]
) -> tuple[dict[str, dict[str, NDArray[Any]]], dict[str, Labels]]:
    """Returns the attributes `extra` and `extra_dict` of a dataset whose splits have these `sizes`."""
    given = {split: named(f"extra[{split!r}]", each) for split, each in by_split("extra", extra, sizes).items()}
    names = dict.fromkeys(checked_name(name) for columns in given.values() for name in columns)
    for name in named("extra_dict", extra_dict):
        if name not in names:
            raise ValueError(f"extra_dict has values for {name!r}, but extra has no such column, only {list(names)}")
    columns: dict[str, dict[str, NDArray[Any]]] = {split: {} for split in sizes}
    labels: dict[str, Labels] = {}
    for name in names:
        values = {split: _values(name, split, given.get(split, {}), size) for split, size in sizes.items()}
        arrays, found = _encoded(name, values)
        if name in extra_dict:
            if found is not None:
                raise ValueError(f"extra_dict has values for {name!r}, so that column must hold their ids, not values")
            given_labels = extra_dict[name]  # Arrow would use an array of dates in place
            own = copy.deepcopy(given_labels) if hasattr(given_labels, "dtype") else given_labels
            found = ColumnLabels(own, f"extra_dict[{name!r}]")
            arrays = {split: _ids(f"extra[{split!r}][{name!r}]", ids, len(found)) for split, ids in arrays.items()}
        if found is not None:
            labels[name] = found
        for split, array in arrays.items():
            columns[split][name] = checks.private(array)
    return columns, labels


def _encoded(name: str, values: Mapping[str, pa.Array]) -> tuple[dict[str, NDArray[Any]], ColumnLabels | None]:
    """Converts a column as `KGDataset.read` would with no options."""
    column, options, driver = extra_column(name), ColumnOptions(), MemoryDriver()
    try:
        runs = [ColumnRun.of(driver, name, run, options) for run in values.values()]
        settled = settle_column(driver, "the dataset", name, runs, options, None)
        arrays = {split: settled.numbers(place) for place, split in enumerate(values)}
        spaces = {column: settled.numbered.space} if settled.numbered else {}
        dated = dated_columns("the dataset", [name], Vocabulary(spaces, constant(None)), None, options).get(column)
    except ValueError as error:
        raise ValueError(
            f"{error}. `KGDataset.read` has the options for text; here, give numbers, typed dates, or ids with their "
            "values in extra_dict"
        ) from None
    if dated is None:
        return arrays, ColumnLabels(spaces[column].load()) if spaces else None
    return by_instant(arrays, dict.fromkeys(arrays, dated.table)), ColumnLabels(dated.own.load())


def _values(name: str, split: str, columns: Mapping[str, Any], n_triple: int) -> pa.Array:
    """One split's part of a column, which a split without triples need not have."""
    if name not in columns:
        if n_triple:
            raise ValueError(f"every split must have the same extra columns, but {split!r} has no {name!r}")
        return pa.nulls(0)
    subject, values = f"extra[{split!r}][{name!r}]", columns[name]
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        # Arrow knows the missing values of a Series, but takes no tensor.
        shape, is_plain = list(np.shape(values)), isinstance(values, (list, tuple)) or hasattr(values, "isna")
        if len(shape) != 1:
            raise ValueError(f"{subject} must have shape [{n_triple}], a value for each triple, not {shape}")
        try:
            values = as_extra(name, values if is_plain else np.asanyarray(values))
        except TypeError as error:
            raise TypeError(f"{subject} must hold numbers, bools, text or dates of one type: {error}") from None
    if len(values) != n_triple:
        raise ValueError(f"{subject} must have shape [{n_triple}], a value for each triple, not [{len(values)}]")
    return values


def _ids(name: str, ids: NDArray[Any], n_label: int) -> NDArray[np.int32]:
    checks.in_range(name, ids[ids != MISSING], n_label)
    return ids.astype(np.int32, copy=False)
