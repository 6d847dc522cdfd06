"""All that commands print. Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import click
from tqdm import tqdm

from raykg.local_ray import joined_or_local_ray

T = TypeVar("T")

_TITLE_WIDTH = 13


def inert(text: str) -> str:
    """`text` with control and invisible characters spelt out, so that a file's name or content cannot act."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(label: object, width: int = 70) -> str:
    """Inert, and no longer than `width`. The middle goes, since paths and IRIs differ most at their ends."""
    text = inert(str(label))
    return text if len(text) <= width else f"{text[: width // 2 - 3]}...{text[-(width // 2) :]}"


def report(title: str, *lines: str, colour: str | None = None) -> None:
    """One entry of a two-column report."""
    for line in lines:
        click.echo(click.style(title.ljust(_TITLE_WIDTH), bold=True) + click.style(inert(line), fg=colour))
        title = ""


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Words a number of things, such as "1 shard" or "1,024 triples", with the noun's right form."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def in_units(n_bytes: int) -> str:
    """Words a size in decimal units, such as 1.5 GB."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= size:
            return f"{n_bytes / size:.{0 if n_bytes >= 10 * size else 1}f} {unit}"
    return f"{n_bytes} B"


def progress(steps: Iterable[T], title: str, total: int | None = None) -> tqdm[T]:
    """A bar that is drawn only on a terminal, and wiped when its `with` ends."""
    return tqdm(steps, title, total, unit="step", leave=False, disable=None, dynamic_ncols=True)


def complain(kind: str, message: str) -> None:
    """An error or a warning, on one line."""
    line = " ".join(filter(None, map(str.strip, message.split("\n"))))
    with tqdm.external_write_mode(nolock=True):
        click.echo(f"raykg: {kind}: {inert(line)}", err=True)


@contextlib.contextmanager
def reported_ray() -> Iterator[None]:
    """As `joined_or_local_ray`, and prints which Ray it is and how long it took to get."""
    started = time.perf_counter()
    with joined_or_local_ray() as address:
        action = f"joined {address}" if address else "started on this machine, loopback only,"
        report("Ray", f"{action} in {time.perf_counter() - started:.1f} s")
        yield
