"""The options that say how the text of extra columns is to be read, whatever format it came in."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from raykg import checks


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
