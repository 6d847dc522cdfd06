"""How an extra column, as a reader gives it, becomes numbers.

A column's dtype depends on all its values. So each run of rows gives a `ColumnSummary`, the summaries together settle
the Arrow type, and each run is then converted by itself. `KGDataset.read` and `prepare` both go this way.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.graph.labels import MISSING, ColumnLabels
from raykg.graph.numbering import ranks
from raykg.readers.messages import shorten

_TEXT = pa.large_string()
_INTEGER = r"^[+-]?[0-9]+$"
_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
_LIKE_A_NUMBER = r"^[+-]?([0-9]*[.,]?[0-9]+|[0-9]{1,3}([.,'\p{Zs}][0-9]{3})+([.,][0-9]+)?)([eE][+-]?[0-9]+)?$"
_EXACT_IN_FLOAT64 = 2**53


class ColumnSummary(NamedTuple):
    """What one run of a column's rows says about the column's type."""

    type: pa.DataType
    """As it was read, or for text, the first of int64, float64 and large_string that holds every value."""
    is_text: bool
    n_value: int
    n_missing: int
    n_like_numbers: int
    """The values that are numbers, perhaps but for a decimal comma."""
    no_number: str | None = None
    """A value that keeps text from being numbers."""
    long_integer: str | None = None
    """An integer that float64 may round."""


def summarise(name: str, values: pa.Array | pa.ChunkedArray) -> ColumnSummary:
    """Looks at a run of the column called `name`. A type that no tensor can stand for is a `ValueError`."""
    values = _plain(name, values)
    present = values.drop_null()
    counts = len(present), values.null_count
    if values.type != _TEXT:
        is_long = pa.types.is_integer(values.type) and len(present)
        extremes = pc.min_max(present).as_py().values() if is_long else ()
        long_integer = next((str(each) for each in extremes if abs(each) > _EXACT_IN_FLOAT64), None)
        return ColumnSummary(
            values.type, False, *counts, 0 if is_labelled(values.type) else len(present), None, long_integer
        )
    text = pc.ascii_trim_whitespace(present)
    is_integer = pc.match_substring_regex(text, _INTEGER)
    integers, others = text.filter(is_integer), text.filter(pc.invert(is_integer))
    words = others.filter(pc.invert(pc.match_substring_regex(others, _NUMBER)))
    if len(words):
        is_like = pc.match_substring_regex(words, _LIKE_A_NUMBER)
        return ColumnSummary(_TEXT, True, *counts, len(text) - len(words) + pc.sum(is_like).as_py(), words[0].as_py())
    long = integers.filter(pc.greater_equal(pc.abs(_parsed(integers, pa.float64())), float(_EXACT_IN_FLOAT64)))
    kind = pa.int64() if not len(others) and _fits_int64(long) else pa.float64()
    return ColumnSummary(kind, True, *counts, len(text), None, long[0].as_py() if len(long) else None)


def settle(name: str, source: str, summaries: Sequence[ColumnSummary]) -> pa.DataType:
    """Returns the type to convert a whole column to. If `is_labelled` of it, the values then get ids.

    Args:
        name: The column's name, for messages.
        source: What to call the input in messages.
        summaries: One for each run of rows, in all the splits.

    Raises:
        ValueError: Typed integers or bools have a missing value.
    """
    subject = f"{source!r}: the extra column {name!r}"
    n_value, n_missing = sum(each.n_value for each in summaries), sum(each.n_missing for each in summaries)
    # A run without values has whatever type its reader fell back on.
    deciding = [each for each in summaries if each.n_value] or [each for each in summaries if each.type != pa.null()]
    kind = _common_type({each.type for each in deciding})
    if n_missing and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        if not any(each.is_text for each in deciding):
            raise ValueError(
                f"{subject} has {n_missing:,} missing values, which {kind} cannot hold. "
                "Fill them in, or save the column as floats, in which they become NaN"
            )
        kind = pa.float64()
    long_integer = next(filter(None, (each.long_integer for each in summaries)), None)
    if long_integer and pa.types.is_floating(kind):
        warnings.warn(
            f"{subject} becomes float64, since not every row has an int64, so integers as long as "
            f"{shorten(long_integer)} may be rounded",
            stacklevel=2,
        )
    no_number = next(filter(None, (each.no_number for each in summaries)), None)
    if no_number and 2 * sum(each.n_like_numbers for each in summaries) > n_value:
        warnings.warn(
            f"{subject} looks like numbers, but {shorten(no_number)} is none, so its values become ids in order of "
            "text. To get numbers, leave a missing value empty, and if they have a decimal comma or marks between "
            "thousands, pass decimal=',' or decimal='.'",
            stacklevel=2,
        )
    return kind


def is_labelled(kind: pa.DataType) -> bool:
    """Tells whether values of this type are replaced by ids, as all but numbers and bools are."""
    return not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """Returns the dtype that a column of this settled type has in the end."""
    return np.dtype(np.int32) if is_labelled(kind) else np.asarray(pa.array([], kind)).dtype


def converted(name: str, values: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """Returns a run of the column called `name` in its settled type, with nulls for missing values."""
    values = _plain(name, values)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if values.type == _TEXT and not is_labelled(kind):
        return _parsed(pc.ascii_trim_whitespace(values), kind)
    try:
        result = values.cast(kind, safe=not pa.types.is_floating(kind))  # `settle` has warned of any rounding.
        if pa.types.is_timestamp(values.type) and not pa.types.is_timestamp(kind) and kind != _TEXT:
            raise pa.ArrowInvalid(f"{values.type} would lose a part of each value")  # which Arrow allows in silence
        return result
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"the extra column {name!r} must hold {kind} throughout: {error}") from None


def encode_column(
    name: str,
    source: str,
    runs: Mapping[str, Sequence[pa.Array | pa.ChunkedArray]],
    kind: pa.DataType | None = None,
) -> tuple[dict[str, NDArray[Any]], ColumnLabels | None]:
    """Converts a whole column in this process.

    Args:
        name: The column's name, for messages.
        source: What to call the input in messages.
        runs: For each split, the column's runs of rows, in order.
        kind: The type to convert to, if that is not to follow from the values.

    Returns:
        For each split, the column as [triple]; and if it holds ids, the values that they stand for, ascending.
    """
    every_run = [run for its_runs in runs.values() for run in its_runs]
    if kind is None:
        kind = settle(name, source, [summarise(name, run) for run in every_run])
    whole = pa.concat_arrays([pa.array([], kind), *(converted(name, run, kind) for run in every_run)])
    if is_labelled(kind):
        encoded = whole.dictionary_encode()
        order = pc.sort_indices(encoded.dictionary)
        labels = ColumnLabels(encoded.dictionary.take(order))
        values = np.append(ranks(order), np.int32(MISSING))[np.asarray(encoded.indices.fill_null(MISSING))]
    else:
        labels, values = None, np.asarray(whole)
    ends = np.cumsum([sum(map(len, its_runs)) for its_runs in runs.values()])
    return dict(zip(runs, np.split(values, ends[:-1]))), labels


def _plain(name: str, values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of numbers, bools, dates, times or large_string, in which empty text is null."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if isinstance(values, pa.ChunkedArray):
        values = pa.concat_arrays([pa.array([], values.type), *values.chunks])
    kind = values.type
    if kind in (pa.string(), pa.string_view(), _TEXT) or pa.types.is_decimal(kind):
        text = values.cast(_TEXT)
        return pc.if_else(pc.equal(text, ""), pa.scalar(None, _TEXT), text)
    if kind == pa.null() or not is_labelled(kind) or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind)):
        return values
    raise ValueError(f"the extra column {name!r} holds {kind}, but must hold one number, bool, text or date a triple")


def _parsed(text: pa.Array, kind: pa.DataType) -> pa.Array:
    return pc.ascii_ltrim(text, "+").cast(kind)


def _fits_int64(integers: pa.Array) -> bool:
    try:
        _parsed(integers, pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    """The files of one input may differ, as int32 and float64 do. What shares no other type is text."""
    if len(kinds) <= 1:
        return kinds.pop() if kinds else pa.float64()
    if not any(map(is_labelled, kinds)):
        return pa.from_numpy_dtype(np.result_type(*map(dtype_of, kinds)))
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return _TEXT
