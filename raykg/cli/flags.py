"""Short ways to declare flags, and to read a group of them in the running command."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource


def flag(*names: str, **settings: Any) -> click.Option:
    """An option whose help shows its default."""
    return click.Option(names, **{"show_default": True, **settings})


def number(*names: str, minimum: int = 1, **settings: Any) -> click.Option:
    return flag(*names, type=_Integer(minimum), metavar="N", **settings)


def choice(*names: str, of: list[str], **settings: Any) -> click.Option:
    """The first choice is the default."""
    return flag(*names, type=click.Choice(of), default=of[0], **settings)


def switch(*names: str, **settings: Any) -> click.Option:
    return click.Option(names, is_flag=True, **settings)


def values_of(flags: Iterable[click.Option]) -> dict[str, Any]:
    """What the running command got for `flags`, by the names of the API's arguments."""
    values = click.get_current_context().params
    return {str(each.name): values[str(each.name)] for each in flags}


def refuse(flags: Iterable[click.Option], reason: str) -> None:
    """Fails if the user gave any of `flags`, which would otherwise be ignored in silence."""
    context = click.get_current_context()
    for each in flags:
        if context.get_parameter_source(str(each.name)) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{each.opts[0]} does not apply {reason}")


class _Integer(click.IntRange):
    name = "integer"  # in errors, where click would say "integer range"
