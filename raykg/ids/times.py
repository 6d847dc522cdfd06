"""Times as ticks: numbers whose differences are durations. A date is a count of days, seconds or microseconds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg import checks
from raykg.ids import dates
from raykg.readers.interface import shorten

TIME = "time"  # the name of the extra column
UNITS = {"D": "days", "s": "seconds", "us": "microseconds"}  # coarsest first

_INT64 = np.iinfo(np.int64)


def as_ticks(name: str, values: Any, unit: str | None, dtype: Any = None) -> NDArray[Any]:
    """Turns an argument that is a time, or an array of times, into ticks of the same shape.

    Args:
        name: What to call the argument in an error.
        values: Ticks, or dates: text, `date`, `datetime` or `numpy.datetime64`. Without a zone, a date is in UTC.
        unit: The graph's `time_unit`.
        dtype: That of the graph's times, if the result must have it. Otherwise the result is int64 or float64.

    Raises:
        ValueError: A time is missing, or is a date that `unit` cannot hold, or a number that `dtype` cannot.
    """
    ticks = _numbers_or_dates(name, values)
    if isinstance(ticks, dates.Instants):
        if unit is None:
            raise ValueError(f"{name} is a date, but the graph's times are plain numbers; give a number like them")
        ticks = ticks_of_dates(name, ticks, unit)
    if dtype is None or ticks.dtype == dtype:
        return ticks
    with np.errstate(invalid="ignore"):
        cast = ticks.astype(dtype)
        is_lost = cast.astype(ticks.dtype) != ticks
    if is_lost.any():
        raise ValueError(f"{name} has {ticks[is_lost][0]}, which the graph's times, being {cast.dtype}, cannot hold")
    return cast


def time_column(by_split: Mapping[str, Any], unit: str | None) -> tuple[dict[str, NDArray[Any]], str | None]:
    """Returns a graph's times as ticks of one dtype, and their unit: `unit`, or else the coarsest for their dates."""
    found = {split: _numbers_or_dates(f"time[{split!r}]", values) for split, values in by_split.items()}
    dated = {split: each for split, each in found.items() if isinstance(each, dates.Instants)}
    numbers = {split: each for split, each in found.items() if isinstance(each, np.ndarray) and each.size}
    if dated and numbers:
        raise ValueError(f"time has dates for {min(dated)!r}, but numbers for {min(numbers)!r}; give all alike")
    if unit is not None:
        checks.choice("time_unit", unit, UNITS)
    elif dated:
        unit = max(map(coarsest_unit, dated.values()), key=list(UNITS).index)
    dtype = np.result_type(np.int64, *(() if unit else numbers.values()))
    ticks = {**found, **{split: ticks_of_dates(f"time[{split!r}]", each, str(unit)) for split, each in dated.items()}}
    return {split: as_ticks(f"time[{split!r}]", each, unit, dtype) for split, each in ticks.items()}, unit


def instants_of(values: NDArray[np.datetime64]) -> dates.Instants:
    """Returns NumPy's dates, of any unit, as instants."""
    seconds = values.astype("M8[s]")
    return dates.Instants(seconds.astype(np.int64), (values - seconds).astype("m8[ns]").astype(np.int64))


def coarsest_unit(instants: dates.Instants) -> str:
    """Returns the first of `UNITS` that holds all the instants, or the last if none does."""
    return {-1: "D", 0: "s"}.get(instants.digits, "us")


def ticks_of_dates(name: str, instants: dates.Instants, unit: str) -> NDArray[np.int64]:
    """Counts the `unit`s from 1970-01-01 UTC to each instant. One that falls between two ticks is a `ValueError`."""
    seconds, nanoseconds = instants
    if unit == "us":
        ticks, is_lost = seconds * 10**6 + nanoseconds // 1000, (nanoseconds % 1000 != 0)
        is_lost |= np.abs(seconds) >= _INT64.max // 10**6
    else:
        ticks, rest = np.divmod(seconds, dates.DAY if unit == "D" else 1)
        is_lost = (rest != 0) | (nanoseconds != 0)
    if is_lost.any():
        lost = dates.Instants(*(np.asarray(each)[is_lost][:1] for each in instants))
        raise ValueError(
            f"{name} has {lost.iso(lost.digits)[0]}, but the graph's times are whole {UNITS[unit]}; round it to those"
        )
    return np.asarray(ticks)


def checked_window(window: Any, dtype: Any) -> float:
    """Returns how many ticks a `window` reaches back among times of this dtype. None reaches as far as can be."""
    is_whole = np.dtype(dtype).kind == "i"
    if window is None:
        return int(_INT64.max) if is_whole else math.inf
    window = window.item() if getattr(window, "ndim", None) == 0 else window
    if checks.number("window, a number of ticks,", window) == 0:
        raise ValueError("window must be above 0, or None for the whole past")
    return min(math.floor(window), int(_INT64.max)) if is_whole else float(window)


def _numbers_or_dates(name: str, values: Any) -> NDArray[Any] | dates.Instants:
    """Returns int64 or float64 for numbers, or for text that is all numbers."""
    if hasattr(values, "detach"):  # a tensor, on any device
        values = values.detach().cpu()
    elif hasattr(values, "isna") and hasattr(values.dtype, "tz"):  # NumPy would make an object of each
        values = pa.array(values)
    array = np.asarray(values)
    if array.dtype.kind in "OU":
        return _from_text(name, array.astype(str))
    if array.dtype.kind not in "iufM":
        raise TypeError(f"{name} must be ticks or dates, not {array.dtype}")
    if np.ma.is_masked(values) or not np.isfinite(array).all():
        raise ValueError(f"{name} has a time that is missing or infinite")
    if array.dtype.kind == "M":
        return instants_of(array)
    if array.dtype.kind == "u" and array.max(initial=0) > np.uint64(_INT64.max):
        raise ValueError(f"{name} has {array.max()}, which int64 cannot hold")
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)


def _from_text(name: str, texts: NDArray[np.str_]) -> NDArray[Any] | dates.Instants:
    for dtype in (np.int64, np.float64):
        try:
            numbers = texts.astype(dtype)
        except (ValueError, OverflowError):
            continue
        return _numbers_or_dates(name, numbers)
    encoded = pa.array(texts.ravel()).dictionary_encode()
    parsed = dates.parse([encoded.dictionary])
    try:
        if not parsed.is_date.all():
            raise ValueError(f"{shorten(encoded.dictionary[int(parsed.is_date.argmin())].as_py())} is neither")
        return parsed.instants().take(np.asarray(encoded.indices).reshape(texts.shape))
    except ValueError as error:
        raise ValueError(f"{name} must be all ticks, or all dates such as 2014-03-02, but {error}") from None
