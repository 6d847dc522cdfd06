"""Helpers that word errors and warnings about an input's content."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Callable

from raykg.readers.interface import MAX_LABEL_BYTES

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

TO_SKIP = "To leave out bad rows, pass skip_bad_rows=True"

# Makes the error for a problem in a row, which is counted from 0.
Blame = Callable[[str, int], ValueError]


def content_error(name: str, problem: str, number: int | None = None, unit: str = "line") -> ValueError:
    """Names the file, then the line or row, counted from 1."""
    return ValueError(f"{name!r}{'' if number is None else f', {unit} {number}'}: {problem}")


def blame_rows(name: str, n_before: int = 0) -> Blame:
    """A `Blame` for rows of the table `name` that come after `n_before` others."""
    return lambda problem, row: content_error(name, problem, n_before + row + 1, "row")


@contextlib.contextmanager
def blaming(name: str, line: int | None = None) -> Iterator[None]:
    """Adds the file's name to a complaint from code that does not know it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise content_error(name, str(error), line) from None


def warn(name: str, left_out: str) -> None:
    """Warns about the file `name`, from the line of the user's program that asked for it to be read."""
    frame, stacklevel = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(str(content_error(name, left_out)), stacklevel=stacklevel)


def warn_of_skipped(rows: Mapping[str, int], literals: Mapping[str, int], false_triples: Mapping[str, int]) -> None:
    """Warns of what was left out, given the counts by file."""
    for path, n in rows.items():
        warn(path, f"skipped {n:,} bad {'row' if n == 1 else 'rows'}")
    for path, n in literals.items():
        left_out = "1 triple with a literal" if n == 1 else f"{n:,} triples with literals"
        warn(path, f"skipped {left_out}. To keep literals, pass keep_literals=True")
    for path, n in false_triples.items():
        warn(path, f"skipped {n:,} {'triple' if n == 1 else 'triples'} marked as false")


def label_problem(role: str, label: str | None) -> str | None:
    """Why `label` cannot be a label, or None if it can."""
    if not label:
        return f"the {role} is {'null' if label is None else 'empty'}"
    if len(label.encode()) > MAX_LABEL_BYTES:
        return f"the {role} is longer than the limit of {MAX_LABEL_BYTES >> 20} MiB"
    return None


def shorten(value: object) -> str:
    """`value` for a message: inert in a terminal, and no longer than a few lines."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
