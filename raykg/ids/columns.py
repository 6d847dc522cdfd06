"""How an extra column, as a reader gives it, becomes numbers.

A column's dtype depends on all its values. So each run of rows gives a `ColumnSummary`, the summaries together settle
the Arrow type, and each run is then converted by itself. `KGDataset.read` and `prepare` both go this way. Dates that
are written as text count as text here, and `raykg.ingest.date_columns` takes over from there.
"""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg import checks
from raykg.ids import dates
from raykg.ids.dates import is_missing
from raykg.ids.numbering import distinct
from raykg.readers.interface import shorten

_TEXT = pa.large_string()
_EXACT_IN_FLOAT64 = 2**53


class ColumnSummary(NamedTuple):
    """What one run of a column's rows says about the column's type."""

    type: pa.DataType
    """As it was read, or for text, the first of int64, float64 and large_string that holds every value."""
    is_text: bool
    n_value: int
    n_missing: int
    n_like_numbers: int
    """The values that are numbers, perhaps but for their marks or a unit."""
    no_number: str | None = None
    """A value that keeps text from being numbers."""
    long_integer: str | None = None
    """An integer that float64 may round."""
    padded: tuple[str, ...] = ()
    """A number of each width that has leading zeros."""
    narrowest: str | None = None
    """The number with the fewest digits before its point."""
    may_be_too_precise: bool = False
    """Whether float64 may take two of the numbers for one."""
    fits_date_format: bool = False
    """Whether the numbers are all dates in the given `date_format`, as 20140302 may be."""
    words: frozenset[str] = frozenset()
    """The first and the last, in alphabetical order, of the values that are not like numbers."""


def each_once(name: str, values: Any, options: ColumnOptions) -> tuple[pa.Array, NDArray[np.int32] | None]:
    """Returns a run of the column called `name` as the functions below take it, and each row's place in that.

    Text and dates come once each, and empty text is null. Numbers and bools stay as they are, and need no places.
    A type that no tensor can stand for is a `ValueError`.
    """
    values = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_decimal(values.type):
        values = pc.replace_substring(values.cast(_TEXT), ".", options.decimal or ".")
    kind = values.type
    if kind in (pa.string(), pa.string_view(), _TEXT):
        texts, uses = distinct(values.cast(_TEXT).fill_null(""))
        return pc.if_else(pc.equal(texts, ""), pa.scalar(None, _TEXT), texts), uses
    is_number = kind == pa.null() or not is_labelled(kind)
    if not (is_number or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind))):
        raise ValueError(
            f"the extra column {name!r} holds {kind}, but must hold one number, bool, text or date a triple"
        )
    array = pa.concat_arrays([pa.array([], kind), *values.chunks])
    if is_number:
        return array, None
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def summarise(values: pa.Array, uses: NDArray[np.int32] | None, options: ColumnOptions) -> ColumnSummary:
    """Looks at what `each_once` has returned for a run."""
    counts, kind = None if uses is None else np.bincount(uses, minlength=len(values)), values.type
    if counts is not None and kind == _TEXT:
        return _summarise_text(values, counts, options)
    n_missing = values.null_count if counts is None else _count(counts, values.is_null())
    n_value = len(values if uses is None else uses) - n_missing
    extremes = pc.min_max(values).as_py().values() if pa.types.is_integer(kind) and n_value else ()
    long_integer = next((str(each) for each in extremes if abs(each) > _EXACT_IN_FLOAT64), None)
    return ColumnSummary(kind, False, n_value, n_missing, n_value * (not is_labelled(kind)), None, long_integer)


def _count(counts: NDArray[np.int64], is_counted: pa.Array) -> int:
    return int(counts[np.asarray(is_counted)].sum())


def _summarise_text(values: pa.Array, uses: NDArray[np.int64], options: ColumnOptions) -> ColumnSummary:
    """`uses` has the number of rows with each value."""
    numbers, is_word = _numbers_and_words(values, options.decimal)
    n_number, n_word = _count(uses, numbers.is_valid()), _count(uses, is_word)
    numbers, words = numbers.drop_null(), values.filter(is_word)
    counts = n_number + n_word, int(uses.sum()) - n_number - n_word
    fits = bool(options.date_format) and dates.all_fit(numbers, str(options.date_format))
    if len(words):
        is_like = are_like_numbers(words)
        example = words[max(pc.index(is_like, False).as_py(), 0)].as_py()
        n_like, fits = n_number + _count(uses[np.asarray(is_word)], is_like), fits and not is_like.true_count
        ends = frozenset(filter(None, pc.min_max(words.filter(pc.invert(is_like))).as_py().values()))
        return ColumnSummary(_TEXT, True, *counts, n_like, example, fits_date_format=fits, words=ends)
    integers = numbers.filter(pc.ascii_is_decimal(pc.ascii_ltrim(numbers, "-")))
    long = integers.filter(pc.greater_equal(pc.abs(integers.cast(pa.float64())), float(_EXACT_IN_FLOAT64)))
    return ColumnSummary(
        pa.int64() if len(integers) == len(numbers) and _fits_int64(long) else pa.float64(),
        True,
        *counts,
        n_number,
        None,
        long[0].as_py() if len(long) else None,
        *widths(integers),
        may_be_too_precise(numbers),
        fits,
    )


def settle(
    name: str, source: str, summaries: Sequence[ColumnSummary], options: ColumnOptions, old: pa.DataType | None = None
) -> pa.DataType:
    """Returns the type to convert a whole column to. If `is_labelled` of it, the values then get ids.

    Args:
        name: The column's name, for messages.
        source: What to call the input in messages.
        summaries: One for each run of rows, in all the splits.
        options: How to read text.
        old: The type of the column's values in a vocabulary, if it holds ids there.

    Raises:
        ValueError: Values would be lost or become one, or the column is numbers but for a few values or their marks.
    """
    n_value, n_missing = sum(each.n_value for each in summaries), sum(each.n_missing for each in summaries)
    # A run without values has whatever type its reader fell back on.
    filled = [each for each in summaries if each.n_value]
    if old is not None:
        return _TEXT if dates.is_dated(old) and any(each.is_text for each in filled) else old
    if name in options.text_columns or (filled and all(each.fits_date_format for each in filled)):
        return _TEXT
    deciding = filled or [each for each in summaries if each.type != pa.null()]
    kind = _common_type({each.type for each in deciding})
    if n_missing and pa.types.is_boolean(kind):
        raise ValueError(
            f"{source!r}: the extra column {name!r} has {n_missing:,} missing values, which bool cannot hold. "
            "Fill them in, or save the column as floats, in which they become NaN"
        )
    if n_missing and pa.types.is_integer(kind):
        kind = pa.float64()

    no_number = next(filter(None, (each.no_number for each in summaries)), None)
    n_like_numbers = sum(each.n_like_numbers for each in summaries)
    # One word among numbers, such as "?", stands for a missing one, however often it comes.
    has_one_word = len({word for each in summaries for word in each.words}) == 1
    if no_number and (2 * n_like_numbers > n_value or (has_one_word and n_like_numbers > 1)):
        remedy = (
            "If they have a decimal comma or marks between thousands, pass decimal=',' or decimal='.'. Otherwise "
            "write each as a plain number, and leave a missing one empty"
        )
        raise _refusal(name, source, f"looks like numbers, but {shorten(no_number)} is none. {remedy}")
    long_integer = next(filter(None, (each.long_integer for each in summaries)), None)
    if long_integer and pa.types.is_floating(kind):
        cause = f"{n_missing:,} missing values. Fill them in" if n_missing else "values that int64 cannot hold"
        raise _refusal(name, source, f"has {shorten(long_integer)}, which float64 would round, and also {cause}")
    integers = [text for each in summaries for text in (*each.padded, each.narrowest) if text]
    if not is_labelled(kind) and (pair := unevenly_padded(integers)):
        problem = f"has both {shorten(pair[0])} and {shorten(pair[1])}, so leading zeros may tell its values apart"
        raise _refusal(name, source, f"{problem}. If they do not, remove them")
    return kind


def may_merge(summaries: Sequence[ColumnSummary], kind: pa.DataType) -> bool:
    """Tells whether a column of this settled type needs `check_apart`."""
    return pa.types.is_floating(kind) and any(each.may_be_too_precise for each in summaries)


def written_numbers(values: pa.Array, options: ColumnOptions) -> pa.Array:
    """Returns the distinct numbers that a run has as text, for `check_apart`."""
    return _numbers_and_words(values if values.type == _TEXT else pa.array([], _TEXT), options.decimal)[0].drop_null()


def check_apart(name: str, source: str, numbers: pa.Array) -> None:
    """Raises a `ValueError` if two different `written_numbers` are the same as float64."""
    if pair := merged_by_float64(numbers):
        problem = f"has {shorten(pair[0])} and {shorten(pair[1])}, which float64 cannot tell apart"
        raise _refusal(name, source, f"{problem}. Round them, or write them as integers of a smaller unit")


def _refusal(name: str, source: str, problem: str) -> ValueError:
    return ValueError(
        f"{source!r}: the extra column {name!r} {problem}. To give its values ids, as for any text, pass "
        f"text_columns={[name]}"
    )


def is_labelled(kind: pa.DataType) -> bool:
    """Tells whether values of this type are replaced by ids, as all but numbers and bools are."""
    return not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """Returns the dtype that a column of this settled type has in the end."""
    return np.dtype(np.int32) if is_labelled(kind) else np.asarray(pa.array([], kind)).dtype


def converted(name: str, values: pa.Array, kind: pa.DataType, options: ColumnOptions) -> pa.Array:
    """Returns a run of the column called `name` in its settled type, with nulls for missing values."""
    if values.type == _TEXT and not is_labelled(kind):
        values = _numbers_and_words(values, options.decimal)[0]
    elif values.type == _TEXT and kind != _TEXT:
        values = pc.if_else(dates.is_missing(values), None, values)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if kind == _TEXT:
        return dates.as_written(values)
    try:
        result = values.cast(kind, safe=not pa.types.is_floating(kind))  # `settle` has refused any rounding.
        if pa.types.is_timestamp(values.type) and not pa.types.is_timestamp(kind):
            raise pa.ArrowInvalid(f"{values.type} would lose a part of each value")  # which Arrow allows in silence
        return result
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"the extra column {name!r} must hold {kind} throughout: {error}") from None


def _fits_int64(integers: pa.Array) -> bool:
    try:
        integers.cast(pa.int64())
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


class ColumnOptions(NamedTuple):
    """Those keywords of `KGDataset.read` that the readers never see."""

    decimal: str | None = None
    date_format: str | Literal[False] | None = None
    text_columns: tuple[str, ...] = ()

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> ColumnOptions:
        """Picks them from the options of `read`, and checks them."""
        decimal, date_format, names = map(options.get, cls._fields)
        if decimal is not None:
            checks.choice("decimal", decimal, (".", ","))
        if date_format is not None and date_format is not False:
            _check_format(date_format)
        if names is not None and (isinstance(names, str) or not isinstance(names, Sequence)):
            raise TypeError(f"text_columns must be a list of the names of extra columns, not {names!r}")
        for name in names or ():
            checks.choice("each of text_columns", name, list(options.get("extra") or ()))
        return cls(decimal, date_format, tuple(names or ()))


def _check_format(date_format: Any) -> None:
    expected = "date_format must be a strptime format with a year, such as '%d/%m/%Y', or False to keep text as it is"
    if not isinstance(date_format, str):
        raise TypeError(f"{expected}, not {date_format!r}")
    example = datetime.datetime(2014, 3, 2, tzinfo=datetime.timezone.utc)
    try:
        has_year = datetime.datetime.strptime(example.strftime(date_format), date_format).year == example.year
    except ValueError as error:
        raise ValueError(f"{expected}: {error}") from None
    if not has_year:
        raise ValueError(f"{expected}, not {date_format!r}")


_PLAIN = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$|^[+-]nan$"
_DIGITS = r"(\p{Nd}*[.,]?\p{Nd}+|\d{1,3}([.,'’\pZ]\d{3})+([.,]\d+)?)([eE][+-]?\d+)?"  # noqa: RUF001
_LIKE_A_NUMBER = rf"""^["(]?[+\x{{2212}}-]?(\p{{Sc}}\pZ?-?)?{_DIGITS}(\pZ?[%\p{{Sc}}]|\pZ[\pL°]{{1,3}})?[")-]?$"""


def _numbers_and_words(texts: pa.Array, decimal: str | None) -> tuple[pa.Array, pa.Array]:
    """Sorts texts into numbers, missing values and words.

    Returns:
        [text]: each number with a decimal point and no marks between its thousands, and null for all else; and bool
        [text], which is true for the words.
    """
    plain = pc.replace_substring(pc.ascii_trim_whitespace(texts), "\N{MINUS SIGN}", "-")
    if decimal is None:
        is_number = pc.match_substring_regex(plain, _PLAIN)
    else:
        mark = rf"[{'.' if decimal == ',' else ','}'\x{{2019}}\pZ]"
        is_number = pc.match_substring_regex(plain, _PLAIN.replace(r"\.", f"[{decimal}]"))
        is_grouped = pc.match_substring_regex(plain, rf"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{decimal}]\d+)?$")
        is_number = pc.or_(is_number, is_grouped)
        plain = pc.replace_substring(pc.replace_substring_regex(plain, mark, ""), decimal, ".")
    is_word = pc.invert(is_number).fill_null(False)
    is_word = pc.replace_with_mask(is_word, is_word, pc.invert(is_missing(texts.filter(is_word))))
    return pc.if_else(is_number, pc.ascii_ltrim(plain, "+"), None), is_word


def are_like_numbers(words: pa.Array) -> pa.Array:
    """Returns bool [word]: true for a number with other marks, a currency or a unit, such as 1.327,5 or 12%."""
    return pc.match_substring_regex(pc.ascii_trim_whitespace(words), _LIKE_A_NUMBER)


def widths(integers: pa.Array) -> tuple[tuple[str, ...], str | None]:
    """Returns one of each width among the plain integers with leading zeros, and the one with the fewest digits."""
    digits = pc.ascii_ltrim(integers, "-")
    lengths = np.asarray(pc.binary_length(digits))
    padded = np.flatnonzero(np.asarray(pc.starts_with(digits, "0")) & (lengths > 1))
    examples = digits.take(padded[np.unique(lengths[padded], return_index=True)[1]])
    return tuple(examples.to_pylist()), digits[lengths.argmin()].as_py() if len(digits) else None


def unevenly_padded(integers: Sequence[str]) -> list[str]:
    """Returns an integer with leading zeros and a narrower one, such as 007 and 12, or an empty list.

    Integers that are all padded to one width, as months often are, stay apart as numbers.
    """
    widest = max((text for text in integers if text.startswith("0")), key=len, default="")
    narrowest = min(integers, key=len, default="")
    return [widest, narrowest] if len(narrowest) < len(widest) else []


def may_be_too_precise(numbers: pa.Array) -> bool:
    """Tells whether float64 could take two of these plain numbers for one. It keeps any 15 digits apart."""
    return bool(pc.match_substring_regex(numbers, r"[1-9](\.?\d){15}|[eE][+-]?0*([3-9]\d\d|\d{4})").true_count)


def merged_by_float64(numbers: pa.Array) -> list[str]:
    """Returns two different plain numbers that have the same float64, or an empty list.

    0.1 and 0.10000000000000001 do not count, since they are one float64 that was printed in two ways.
    """
    texts = numbers.drop_null().unique()
    floats = np.asarray(texts.cast(pa.float64()))
    ascending = np.sort(floats)
    is_shared = np.isin(floats, ascending[1:][ascending[1:] == ascending[:-1]])
    spellings = defaultdict(list)
    for value, text in zip(floats[is_shared].tolist(), texts.filter(is_shared).to_pylist()):
        spellings[value].append(text)
    for value, its_texts in spellings.items():
        for text in (text for text in its_texts if not _prints_as(value, Decimal(text))):
            if others := [other for other in its_texts if Decimal(other) != Decimal(text)]:
                return sorted([text, others[0]])
    return []


def _prints_as(value: float, number: Decimal) -> bool:
    """Tells whether `number` is `value`, rounded to as many digits as it has."""
    return number == Decimal(f"{value:.{max(len(number.as_tuple().digits) - 1, 0)}e}")
