"""Reads text as numbers, and notices where that would lose something."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.graph.dates import is_missing

_PLAIN = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$|^[+-]nan$"
_DIGITS = r"(\p{Nd}*[.,]?\p{Nd}+|\d{1,3}([.,'’\pZ]\d{3})+([.,]\d+)?)([eE][+-]?\d+)?"  # noqa: RUF001
_LIKE_A_NUMBER = rf"""^["(]?[+\x{{2212}}-]?(\p{{Sc}}\pZ?-?)?{_DIGITS}(\pZ?[%\p{{Sc}}]|\pZ[\pL°]{{1,3}})?[")-]?$"""


def plain_numbers(texts: pa.Array, decimal: str | None) -> tuple[pa.Array, pa.Array]:
    """Sorts texts into numbers, missing values and words.

    Returns:
        [text]: each number with a decimal point and no marks between its thousands, and null for all else; and the
        words, as they were written.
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
    others = texts.filter(pc.invert(is_number))
    return pc.if_else(is_number, pc.ascii_ltrim(plain, "+"), None), others.filter(pc.invert(is_missing(others)))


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
