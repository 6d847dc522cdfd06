"""Reads texts as instants, whatever their spelling, and writes instants as ISO text.

`parse` says what each distinct text could mean. Whether 02/03/2014 is in February depends on the other texts of its
column, so `ParsedDates.instants` then decides for all of them together.
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.readers.interface import shorten

DAY = 86_400  # in seconds

_TEXT = pa.large_string()
_NO_VALUE = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"]
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_DAYS_IN_400_YEARS = 146_097

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, None)}
_MONTH = "|".join(_MONTH_NUMBERS)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_ORDINAL = r"(?:st|nd|rd|th|\.)?"

# Rarer spellings, which are first rewritten as one of the usual.
_REWRITTEN = {
    r'^"(.*)"(\^\^\S+)?$': r"\1",  # an RDF literal
    r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)": r"\1-\2-\3t\4:\5:\6",
    r"^(\d{4})[年_](\d\d?)[月_](\d\d?)日?": r"\1-\2-\3",
    r"^(\d\d?)\. (\d\d?)\. (\d{4})": r"\1.\2.\3",
    r"(st|nd|rd|th) of ": " ",
    r"(-\d\dt\d\d)(z|[+-]|$)": r"\1:00\2",
    r"(-\d\d-\d\d)([+-]\d\d:\d\d)$": r"\1t00:00\2",
    rf"^{_WEEKDAY}({_MONTH}) +(\d\d?) (\d\d:.*) (\d{{4}})$": r"\2 \1 \4 \3",  # as C's ctime writes it
}
_ANY_DAY = (
    r"[+-]?[\d#]{1,11}[-/.][\d#]{1,4}(?:[-/.][\d#]{1,4})?"
    rf"|\d{{1,4}}{_ORDINAL}[-/ ]?(?:{_MONTH})\.?,?[-/ ]?\d{{1,4}}"
    rf"|(?:{_MONTH})\.?,?[-/ ]+(?:\d\d?{_ORDINAL},?[-/ ]+)?\d{{2,4}}"
)
_DAY_AND_TIME = (
    rf"^(?:{_WEEKDAY})?(?P<day>{_ANY_DAY})"
    r"(?:(?:t|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"\pZ?(?P<half>[ap]m)? ?(?:utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>[0-5]\d)?)?(?: utc)?)?z?$"
)
# A time that is impossible or in a named zone, or a month in another language.
_LIKE_A_DATE = (
    rf"^(?:{_WEEKDAY})?(?:{_ANY_DAY})[t_, ]+\d\d?[:.]\d\d|^\d\d?\.?[- ](?:de )?\pL{{3,}}\.?[- ](?:de )?\d{{4}}$"
)
_PLAIN_ISO = r"^[1-9]\d{3}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?Z?)?$"

_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_UNAMBIGUOUS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<y>[+-][\d#]+|[\d#]{3,4}|\d\d?(?=-##))-(?P<m>\d\d?|##)-(?P<d>\d\d?|##)",
        r"(?P<y>\d{4})([/.])(?P<m>0?[1-9]|[1-3]\d)\2(?P<d>0?[1-9]|[1-3]\d)",
        r"(?P<y>[+-]?\d{4})[-/](?P<m>0?[1-9]|00|1[0-2]|##)",
        r"(?P<m>0?[1-9]|1[0-2])[-/](?P<y>\d{4})",
        r"(?P<y>\d{4})\W*(?P<m>[a-z]+)\W*(?P<d>\d\d?)",
        rf"(?P<d>\d\d?){_ORDINAL}\W*(?P<m>{_MONTH})\W*(?P<y>\d{{3,4}})",
        rf"(?P<m>[a-z]+)\W+((?P<d>\d\d?){_ORDINAL}\W+)?(?P<y>\d{{4}})",
    )
]


class Reading(enum.IntEnum):
    """What one text is, taken by itself."""

    MISSING = 0
    OTHER = 1  # no date
    UNREADABLE = 2  # written like a date, but impossible, or with a year of two digits
    CERTAIN = 3
    DAY_FIRST = 4  # 25/03/2014
    MONTH_FIRST = 5  # 03/25/2014
    EITHER = 6  # 02/03/2014


class Instants(NamedTuple):
    """Points in time. It takes two numbers to hold both nanoseconds and the years of history."""

    seconds: NDArray[np.int64]
    """[instant], since 1970-01-01 UTC."""
    nanoseconds: NDArray[np.int64]
    """[instant], within the second."""

    def take(self, places: Any) -> Instants:
        """Returns those at some indices, in a slice or under a mask."""
        return Instants(self.seconds[places], self.nanoseconds[places])

    @property
    def digits(self) -> int:
        """How many digits after the second hold them all: 0, 3, 6 or 9. It is -1 if all are at midnight."""
        if not self.nanoseconds.any():
            return 0 if (self.seconds % DAY).any() else -1
        return next(digits for digits in (3, 6, 9) if not (self.nanoseconds % 10 ** (9 - digits)).any())

    def iso(self, digits: int) -> pa.Array:
        """Returns large_string [instant], such as 2014-03-02T09:30:00, or for -1 `digits`, 2014-03-02."""
        text = pa.array(np.datetime_as_string(self.seconds.astype("M8[s]"), "D" if digits < 0 else "s")).cast(_TEXT)
        text = pc.replace_substring_regex(text, r"^-(\d{3}-)", r"-0\1")  # NumPy counts the sign as a digit.
        text = pc.replace_substring_regex(text, r"^(\d{5})", r"+\1")
        if digits <= 0:
            return text
        fraction = pc.ascii_lpad(pa.array(self.nanoseconds // 10 ** (9 - digits)).cast(_TEXT), digits, "0")
        return pc.binary_join_element_wise(text, fraction, pa.scalar(".", _TEXT))


class ParsedDates(NamedTuple):
    """What `parse` makes of some texts."""

    readings: NDArray[np.int8]
    """[text], each a `Reading`."""
    seconds: NDArray[np.int64]
    """[text, 2], if the day comes first and if the month does. They differ only for `Reading.EITHER`."""
    nanoseconds: NDArray[np.int64]
    """[text]"""
    examples: dict[Reading, str]
    """A text of each reading that occurs."""

    @property
    def is_date(self) -> NDArray[np.bool_]:
        """[text]: true where there is an instant."""
        return self.readings >= Reading.CERTAIN

    @property
    def are_dates(self) -> bool:
        """Whether most of the texts that are not missing are written like dates."""
        return bool(np.count_nonzero(self.readings > Reading.OTHER) > np.count_nonzero(self.readings == Reading.OTHER))

    @property
    def day_first(self) -> bool | None:
        """Whether the day comes before the month, or None if no text settles that."""
        has_day_first, has_month_first = (each in self.examples for each in (Reading.DAY_FIRST, Reading.MONTH_FIRST))
        return None if has_day_first == has_month_first else has_day_first

    @property
    def stray(self) -> str | None:
        """A text that is neither a date nor missing, if there is one."""
        return self.examples.get(Reading.UNREADABLE, self.examples.get(Reading.OTHER))

    def instants(self, day_first: bool | None = None) -> Instants:
        """Returns an instant for each text, which is 0 unless `is_date`.

        Args:
            day_first: The order of day and month to assume if no text settles it.

        Raises:
            ValueError: The order is unknown, or differs from text to text.
        """
        examples = {reading: shorten(text) for reading, text in self.examples.items()}
        if Reading.DAY_FIRST in examples and Reading.MONTH_FIRST in examples:
            raise ValueError(
                f"the day comes first in {examples[Reading.DAY_FIRST]}, but the month in "
                f"{examples[Reading.MONTH_FIRST]}. Write them in one order, or as in 2014-03-02"
            )
        day_first = day_first if self.day_first is None else self.day_first
        if day_first is None and Reading.EITHER in examples:
            raise ValueError(f"{examples[Reading.EITHER]} may have the day or the month first")
        return Instants(self.seconds[:, 0 if day_first else 1], self.nanoseconds)

    def keys(self) -> pa.Array:
        """Returns large_string [text], which are equal where the `instants` are, and null unless `is_date`."""
        return pc.if_else(self.is_date, self.instants().iso(digits=9), None)


def is_missing(texts: pa.Array) -> pa.Array:
    """Returns bool [text]: true for null, and for the words with which programs write a missing number or date."""
    return pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(texts)).fill_null(""), pa.array(_NO_VALUE, _TEXT))


def is_dated(kind: pa.DataType) -> bool:
    """Tells whether values of this Arrow type are dates, with or without a time of day."""
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def as_written(values: pa.Array) -> pa.Array:
    """Returns typed values as large_string. Timestamps are written in UTC."""
    return (values.cast(pa.timestamp(values.type.unit)) if pa.types.is_timestamp(values.type) else values).cast(_TEXT)


def all_fit(numbers: pa.Array, date_format: str) -> bool:
    """Tells whether all of some numbers are dates in this format, digit for digit: %Y%m%d does not take 201432."""
    texts = (scalar.as_py() for scalar in numbers.unique())
    return all((moment := _strptime(text, date_format)) and moment.strftime(date_format) == text for text in texts)


def _strptime(text: str, date_format: str) -> datetime.datetime | None:
    """Returns the time that `text` gives in this format, in UTC unless it has an offset. None if it does not fit."""
    try:
        moment = datetime.datetime.strptime(text.strip(), date_format)
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=_EPOCH.tzinfo)


def parse(parts: Iterable[pa.Array], date_format: str | None = None) -> ParsedDates:
    """Reads distinct texts, or typed dates, holding one part of them at a time. There must be at least one part.

    Args:
        parts: Runs of the texts.
        date_format: A `strptime` format. A text that does not fit it must have its year first, or its month's name.
    """
    columns = []
    examples: dict[Reading, str] = {}
    for texts in map(as_written, parts):
        columns.append(_parse_part(texts, date_format))
        for reading, place in zip(*np.unique(columns[-1][0], return_index=True)):
            examples.setdefault(Reading(reading), texts[place].as_py())
    readings, seconds, nanoseconds = map(np.concatenate, zip(*columns))
    return ParsedDates(readings, seconds, nanoseconds, examples)


def _parse_part(texts: pa.Array, date_format: str | None) -> tuple[NDArray[Any], ...]:
    """Returns the arrays of `ParsedDates`. Each way of reading gets the texts that those before it have left."""
    readings = np.where(np.asarray(is_missing(texts)), Reading.MISSING, Reading.OTHER).astype(np.int8)
    seconds, nanoseconds = np.zeros((len(texts), 2), np.int64), np.zeros(len(texts), np.int64)

    def left(pattern: str) -> NDArray[np.int64]:
        places = np.flatnonzero(readings == Reading.OTHER)
        return places.compress(np.asarray(pc.match_substring_regex(texts.take(places), pattern)))

    def keep(places: NDArray[np.int64], times: pa.Array) -> None:
        places, microseconds = places[np.asarray(times.is_valid())], np.asarray(times.drop_null().cast(pa.int64()))
        readings[places], seconds[places] = Reading.CERTAIN, microseconds[:, None] // 10**6
        nanoseconds[places] = microseconds % 10**6 * 1000

    if date_format:
        places = left(r"\d")
        moments = (_strptime(text, date_format) for text in texts.take(places).to_pylist())
        keep(places, pa.array([each and each - _EPOCH for each in moments], pa.duration("us")))
    with contextlib.suppress(pa.ArrowInvalid):  # Arrow is far faster, but one impossible day stops it.
        places = left(_PLAIN_ISO)
        keep(places, pc.ascii_rtrim(texts.take(places), "Z").cast(pa.timestamp("us")))
    places = left(r"\d\d|##")
    readings[places], seconds[places], nanoseconds[places] = _by_pattern(texts.take(places), bool(date_format))
    seconds[readings < Reading.CERTAIN] = nanoseconds[readings < Reading.CERTAIN] = 0
    return readings, seconds, nanoseconds


def _by_pattern(texts: pa.Array, has_format: bool) -> tuple[NDArray[Any], ...]:
    """Reads the times of day as whole arrays, and the days, of which there are few, one by one."""
    texts = pc.ascii_lower(pc.utf8_trim_whitespace(texts))
    for pattern, replacement in _REWRITTEN.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    found = pc.extract_regex(texts, _DAY_AND_TIME)
    fields = {field.name: values.fill_null("") for field, values in zip(found.type, found.flatten())}

    def number(name: str, pad: Any = pc.ascii_lpad) -> NDArray[np.int64]:
        return np.asarray(pad(fields[name], 9, "0").cast(pa.int64()))

    def has(name: str, value: str) -> NDArray[np.bool_]:
        return np.asarray(pc.equal(fields[name], value))

    hour, is_24_hour = number("hour"), has("half", "")
    clock = (np.where(is_24_hour, hour, hour % 12 + 12 * has("half", "pm")) * 60 + number("minute")) * 60
    clock += number("second")
    offset = (number("hours") * 60 + number("minutes")) * np.where(has("sign", "-"), -60, 60)

    days = fields["day"].dictionary_encode()
    by_day = np.array([_day(day, has_format) for day in days.dictionary.to_pylist()], np.int64).reshape(-1, 3)
    readings, day_numbers = by_day[np.asarray(days.indices), 0], by_day[np.asarray(days.indices), 1:]
    is_impossible = (clock > DAY) | (np.abs(offset) >= DAY) | (~is_24_hour & (hour > 12))
    is_like = np.asarray(pc.match_substring_regex(texts, _LIKE_A_DATE))
    readings[np.where(readings == Reading.OTHER, is_like, is_impossible)] = Reading.UNREADABLE
    return readings, day_numbers * DAY + (clock - offset)[:, None], number("fraction", pc.ascii_rpad)


def _day(text: str, has_format: bool) -> tuple[Reading, int, int]:
    """Returns how a day reads, and its number since 1970-01-01 if the day comes first and if the month does."""
    if text in ("####-##-##", "0000-00-00"):
        return Reading.MISSING, 0, 0
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = map(int, match.group(1, 3, 4))
        if len(match[4]) == 2 or has_format:
            return Reading.UNREADABLE if 1 <= min(first, second) <= 12 else Reading.OTHER, 0, 0
        one = _day_number(year, second, first)
        other = one if match[2] == "." else _day_number(year, first, second)
        if one is not None and other is not None:
            return Reading.CERTAIN if one == other else Reading.EITHER, one, other
        if one is not None:
            return Reading.DAY_FIRST, one, one
        return (Reading.UNREADABLE, 0, 0) if other is None else (Reading.MONTH_FIRST, other, other)
    if not (match := next(filter(None, (pattern.fullmatch(text) for pattern in _UNAMBIGUOUS)), None)):
        return Reading.UNREADABLE if re.search(_MONTH, text) else Reading.OTHER, 0, 0
    # An unknown digit, month or day stands for the first of its period.
    parts = {name: part.replace("#", "0") for name, part in match.groupdict("0").items()}
    year, month, day = int(parts["y"]), int(_MONTH_NUMBERS.get(parts["m"], parts["m"])), int(parts.get("d", 0))
    if max(month, day) > 31:
        return Reading.OTHER, 0, 0
    number = _day_number(year, month or 1, day or 1) if match["y"].strip("+-#") and (month or not day) else None
    return (Reading.UNREADABLE, 0, 0) if number is None else (Reading.CERTAIN, number, number)


def _day_number(year: int, month: int, day: int) -> int | None:
    """Python's dates have the years 1 to 9999 only, but the calendar repeats every 400 years."""
    cycles, year = divmod(year - 2000, 400)
    try:
        return (datetime.date(2000 + year, month, day) - _EPOCH.date()).days + cycles * _DAYS_IN_400_YEARS
    except ValueError:
        return None
