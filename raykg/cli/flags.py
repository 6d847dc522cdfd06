"""Short ways to declare flags, to read a group of them in the running command, and to name them in messages."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource

_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_VALUE = rf"True|False|\(.*?\)|\[.*?\]|\{{.*?\}}|{_QUOTED}|\d+"
# Quoted text comes from the user's files or their names, so it is matched only to be passed over.
_KEYWORD = re.compile(rf"(?<!\w)(?:{_QUOTED})|(?<![\w/.-])(?P<name>\w+)(?P<equals>=(?P<value>{_VALUE})?)?")


def flag(*names: str, **settings: Any) -> click.Option:
    """An option whose help shows its default."""
    return click.Option(names, **{"show_default": True, **settings})


def number(*names: str, minimum: int = 1, **settings: Any) -> click.Option:
    """An option that takes an integer of at least `minimum`."""
    return flag(*names, type=_Integer(minimum), metavar="N", **settings)


def choice(*names: str, of: list[str], **settings: Any) -> click.Option:
    """An option that takes one `of` some words. The first is the default."""
    return flag(*names, type=click.Choice(of), default=of[0], **settings)


def switch(*names: str, **settings: Any) -> click.Option:
    """An option that takes no value."""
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


def in_flags(message: str, flags: Iterable[click.Parameter]) -> str:
    """A message from the API, with its keywords as flags: `header=True` becomes `--header true`."""
    by_name = {each.name: each for each in flags if isinstance(each, click.Option)}

    def respell(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        # "header" is just a word, unless it has a value or is the message's subject.
        if name not in by_name or not (match["equals"] or "_" in name or match.start() == 0):
            return match[0]
        option = by_name[name]
        if not value or (option.is_flag and value == "True"):
            return option.opts[0]
        if value[0] in "([{":
            value = value[1:-1].replace(", ", ",").replace(": ", "=")
        return f"{option.opts[0]} {value.lower() if value in ('True', 'False') else value}"

    return _KEYWORD.sub(respell, message)


class _Integer(click.IntRange):
    name = "integer"  # in errors, where click would say "integer range"
