"""Checks on arguments. Each returns the value in its canonical form, or says what was wrong with it."""

from __future__ import annotations

import contextlib
import math
import numbers
import weakref
from collections.abc import Callable, Collection, Sized
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

MAX_ID = 2**31 - 1
_ROWS_AT_ONCE = 1024

# By id, the arrays that have been handed out only as read-only views.
_OWNED: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()


def integer(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """`value` as an int from `minimum` to `maximum`, inclusive. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}")
    return int(value)


def number(name: str, value: Any, minimum: float = 0.0, maximum: float = math.inf) -> float:
    """`value` as a finite float from `minimum` to `maximum`, inclusive. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and minimum <= float(value) <= maximum):
        expected = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise ValueError(f"{name} must be finite and {expected}, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. It may also be 0 or 1."""
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which must be one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def instance(name: str, value: Any, kind: type[T]) -> T:
    """`value`, which must be a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def length_limits(min_length: Any, max_length: Any) -> tuple[int, int | None]:
    """The least width, which is 0 for None, and the greatest, which stays None."""
    least = 0 if min_length is None else integer("min_length", min_length, maximum=MAX_ID)
    most = None if max_length is None else integer("max_length", max_length, maximum=MAX_ID)
    if most is not None and least > most:
        raise ValueError(f"min_length must be at most max_length, {most}, not {least}")
    return least, most


def padding_value(field: str, value: Any, dtype: Any, stored: Callable[[Any, Any], float]) -> float:
    """`value` as `dtype` holds it. `stored(value, dtype)` does the cast, as NumPy or torch would."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, (int, float)):
        raise TypeError(f"the padding value of field {field!r} must be a real number, not {value!r}")
    with contextlib.suppress(OverflowError, RuntimeError):
        held = stored(value, dtype)
        # A float may round, as 0.1 must, but not all the way to zero or infinity.
        may_round = isinstance(value, float) and isinstance(held, (float, complex))
        if held == value or (may_round and held != 0 and not math.isinf(abs(held))):
            return held
    raise ValueError(f"field {field!r} has dtype {dtype}, which cannot hold the padding value {value!r}")


def rectangular(name: str, values: Any) -> NDArray[Any]:
    """`values` as an array. NumPy's own error for uneven rows names neither the argument nor a row."""
    with contextlib.suppress(ValueError):
        array = np.asarray(values)
        if array.dtype != object or array.ndim != 1:  # as a data frame's column of lists is
            return array
    lengths = [len(row) if isinstance(row, Sized) else 1 for row in values]
    for row, length in enumerate(lengths):
        if length != lengths[0]:
            raise ValueError(
                f"the rows of {name} must be equally long, but row 0 has {lengths[0]} values and row {row} has "
                f"{length}; cut or fill them to one length"
            )
    return np.asarray(values)


def ids(name: str, values: Any, shape: tuple[int | str, ...], limit: Any, padded: bool = False) -> NDArray[np.int32]:
    """`values` as a read-only, contiguous int32 array, which no later change to `values` reaches.

    `shape` gives each axis a length, or a name if any length will do. Ids run from 0 to below `limit`, which is one
    number, or one for each column. If the array is `padded`, -1 stands for no id.
    """
    expected = f"{name} must have shape [{', '.join(map(str, shape))}]"
    if isinstance(values, (list, tuple)) and values and getattr(values[0], "ndim", None) == len(shape):
        raise ValueError(f"{expected}, not be a list of {len(values)} arrays; join them with numpy.concatenate")
    array = rectangular(name, values)
    if array.ndim != len(shape) or any(isinstance(n, int) and n != found for n, found in zip(shape, array.shape)):
        raise ValueError(f"{expected}, not {list(array.shape)}")
    if np.ndim(limit):
        telling = array if padded else _highest_rows(array)
        for column, end in enumerate(limit):
            in_range(f"column {column} of {name}", telling[..., column], end, padded)
    else:
        in_range(name, array, limit, padded)
    return private(array, np.int32)


def _highest_rows(rows: NDArray[Any]) -> NDArray[Any]:
    """Fewer rows, which have each column's highest id, or a negative one. NumPy is slow down a single column."""
    n_row = len(rows) // _ROWS_AT_ONCE * _ROWS_AT_ONCE
    if not n_row or rows.dtype.kind not in "iu" or not rows.flags.c_contiguous:
        return rows
    runs = rows[:n_row].view(rows.dtype.str.replace("i", "u")).reshape(-1, _ROWS_AT_ONCE, *rows.shape[1:])
    return np.concatenate([runs.max(axis=0).astype(rows.dtype), rows[n_row:]])


def in_range(name: str, array: NDArray[Any], end: int, padded: bool = False) -> None:
    """Raises an error unless `array` holds only integers from 0 to below `end`, and if it is `padded`, -1."""
    if not array.size:
        return
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer ids, not {array.dtype}")
    # Read as unsigned, a negative number is huge, so one pass finds both faults.
    if not padded and int(array.view(array.dtype.str.replace("i", "u")).max()) < min(end, 1 << 8 * array.itemsize - 1):
        return
    lowest, highest = int(array.min()), int(array.max())
    if lowest < -padded or highest >= end:
        raise ValueError(f"{name} holds {lowest if lowest < -padded else highest}, but ids run from 0 to {end - 1}")


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Ray hands actors read-only arrays, so this also gives each kernel a single signature."""
    view = array.view()
    view.flags.writeable = False
    return view


def private(array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
    """A read-only, contiguous array that nobody can change: a copy, unless `array` is such an array already.

    That it is read-only proves nothing, since it may be a view of an array, a tensor or a file that is not.
    """
    is_owned = array.base is not None and _OWNED.get(id(array.base)) is array.base
    return owned(np.ascontiguousarray(array, dtype) if is_owned else np.array(array, dtype, order="C"))


def owned(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view that `private` will not copy. The caller has made `array`, and never writes to it again."""
    view = frozen(array)
    _OWNED[id(view.base)] = view.base  # type: ignore[assignment]
    return view


class FixedSettings:
    """Refuses a change to the attributes in `_fixed`. What was derived from them would not follow."""

    _fixed: ClassVar[Collection[str]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, value)
        if name in self._fixed and old is not value and not (np.isscalar(old) and old == value):
            raise AttributeError(f"{name} is fixed at construction; make a new {type(self).__name__}")
        super().__setattr__(name, value)
