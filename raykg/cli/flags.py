"""Every flag of the commands. A flag's name, as in `skip_bad_rows`, is that of the API's argument that it sets."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource


def text(usage: str, help: str, parse: Callable[[Any], Any] = str, **settings: Any) -> click.Option:
    """Declares a flag with a value, as in "--columns H,R,T". The command gets `parse(value)`, or None without one."""
    name, metavar = usage.split()

    def parsed(context: click.Context, flag: click.Parameter, value: Any) -> Any:
        return None if value is None else parse(value)

    return click.Option([name], metavar=metavar, help=help, callback=parsed, show_default=True, **settings)


def number(names: str, help: str, default: int | None = None, minimum: int = 1, **settings: Any) -> click.Option:
    """Declares a flag that takes an integer. `names` is the flag, and then the argument's name if that differs."""
    settings.update({} if default is None else {"default": default, "show_default": True})
    return click.Option(names.split(), type=_Integer(minimum), metavar="N", help=help, **settings)


def choice(name: str, words: str, help: str, has_default: bool = True) -> click.Option:
    """Declares a flag that takes one of some `words`, of which the first is the default."""
    default = words.split()[0] if has_default else None
    return click.Option([name], type=click.Choice(words.split()), default=default, show_default=True, help=help)


def switch(names: str, help: str, default: bool = False) -> click.Option:
    """Declares a flag that takes no value."""
    return click.Option(names.split(), is_flag=True, default=default, show_default=default, help=help)


class _Integer(click.IntRange):
    name = "integer"  # in errors, where click would say "integer range"


def _names(value: str) -> list[str]:
    return next(csv.reader([value], skipinitialspace=True))


def _column(value: str) -> str | int:
    return int(value) if value.isdecimal() else value


def _columns(value: str) -> list[str | int]:
    return list(map(_column, _names(value)))


def _extra(values: tuple[str, ...]) -> dict[str, str | int] | None:
    extra: dict[str, str | int] = {}
    for name, _, column in (entry.partition("=") for value in values for entry in _names(value)):
        if name in extra or (name.isdecimal() and not column):
            raise click.BadParameter("give each column a name of its own, as time=3,weight=4 does.")
        extra[name] = _column(column or name)
    return extra or None


def _paths(values: tuple[str, ...]) -> dict[str, str] | None:
    paths = {name: path for name, _, path in (value.partition("=") for value in values) if name and path}
    if len(paths) < len(values):
        raise click.BadParameter("give each path a name of its own, before an equals sign.")
    return paths or None


def _delimiter(value: str) -> str:
    return "\t" if value == r"\t" else value


def _header(value: str) -> bool | int:
    if value.lower() not in ("true", "false") and not value.isdecimal():
        raise click.BadParameter(f"{value!r} is not true, false or the number of the header's line.")
    return int(value) if value.isdecimal() else value.lower() == "true"


def _or_false(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda value: False if value.lower() == "false" else parse(value)


def _numbers(kind: type, expected: str) -> Callable[[str], list[Any]]:
    def parse(value: str) -> list[Any]:
        try:
            return list(map(kind, value.split(",")))
        except ValueError:
            raise click.BadParameter(f"give {expected}, not {value!r}.") from None

    return parse


# One line for each option of `KGDataset.read` and `prepare`. Every command takes these, and passes them on by name.
READING = [
    text("--format NAME", "Such as tsv, parquet, ntriples or openke. By default, it follows from the files' names."),
    text("--columns H,R,T", "Head, relation and tail, by name or by position from 0. An edge list has two.", _columns),
    text("--delimiter CHAR", r"What parts the fields; \t is a tab, and whitespace any spaces and tabs.", _delimiter),
    text("--header [true|false|LINE]", "Whether the first row is a header, or the header's line.", _header),
    text("--encoding NAME", "The files' text encoding.", default="utf-8"),
    switch("--skip-bad-rows", "Leave out rows with missing, empty or extra fields."),
    switch("--keep-literals", "Make entities of RDF literals, whose triples are otherwise left out."),
    text("--entity-types PATH", "A node table with each entity's label and type."),
    text("--type-columns H,T", "The columns of both types; with --entity-types, of the label and the type.", _columns),
    switch("--ragged", "Let rows have any number of fields after those that are read."),
    text("--truth-column COLUMN", "It has 1 for a true triple, and -1 or 0 for a false one.", _column),
    choice("--integers", "ids labels", "Whether triples of integers keep them as ids, or get new ids.", False),
    text("--id-spaces [H,T|false]", "Kinds of heads and tails that are numbered apart: user,item.", _or_false(_names)),
    switch("--new-relations", "Let a split without a header have only relations that train lacks."),
    choice("--decimal", ". ,", "The decimal mark in extra columns, which may then have marks for thousands.", False),
    text("--date-format [FORMAT|false]", "For extra columns, such as %d/%m/%Y; false keeps text.", _or_false(str)),
    text("--text-columns NAME,...", "Extra columns to keep as text, although they look like numbers or dates.", _names),
    switch("--drop-duplicates", "Keep only the first of equal triples within each split."),
    text("--extra NAME[=COLUMN],...", "Further columns to keep: time=3,weight=confidence.", _extra, multiple=True),
    text("--time COLUMN", "The column with each triple's time, by name or by position from 0.", _column),
    text("--false-triples SPLIT=PATH", "Triples known to be false. Give it for each split.", _paths, multiple=True),
    text(
        "--features NAME=PATH", "A table of labels and their vectors. Give it for each feature.", _paths, multiple=True
    ),
    text("--missing-features NUMBER", "What to fill in for an entity that a feature lacks.", float, type=float),
    switch("--keep-isolated", "Make entities of labels that only features or a node table have."),
    text("--vocabulary PATH", "An earlier store or saved dataset, whose labels keep their ids."),
    text("--relation-vocabulary PATH", "The same for the relations alone, as for an inductive model's second graph."),
    choice("--part", "training inference", "Which graph to read of a folder that has both.", False),
    choice("--unknown", "add error skip", "What to do about labels that the vocabulary lacks."),
]
# Likewise, but only for the commands that write a graph. To the others, --split names the split to serve.
SPLITTING = [
    text(
        "--split TRAIN,VALID,TEST",
        "Split an input that is all train in these shares: by pair, or with --time, by time.",
        _numbers(float, "three numbers, such as 0.9,0.05,0.05"),
    ),
    choice("--split-by", "pair triple entity head tail time", "What --split keeps together.", False),
    text("--split-relations NAME,...", "Hold out only these relations. Those without labels go by id.", _names),
    text("--split-at VALID,TEST", "In place of --split, the first time of valid and of test.", _names),
    number("--seed", "For --split, and for a store's sharding.", 0, minimum=0),
]

SHARDS = number("--shards n_shard", "Devices to split the entities over. A store has its own.", 4)
FLAT = switch("--flat-negative-format", "A device's triples share their negatives.")
DRAWING = [
    number("--negatives n_negative", "Negatives for each triple, from each shard if any.", 32),
    FLAT,
    switch("--local-sampling", "Use each negative on the shard that it comes from."),
    switch("--filter", "Mask the negatives that make a triple of the split."),
]
SAMPLING = [
    text("--split NAME", "The split to serve.", default="train"),
    SHARDS,
    choice("--partition-mode", "ht_shardpair h_shard t_shard", "Whose shards group the triples."),
    switch("--add-inverse-triples", "Serve each triple's inverse too."),
    choice("--sampler", "rigid random", "Every triple once an epoch, or draws with replacement."),
    number("--shard-bs", "Triples for each device in a batch.", 512),
    number("--batches-per-step", "Batches in one step.", 8),
    switch("--hrt-freq-weighting", "Add triple_weight, which is higher for rarer triples."),
    choice("--negative-sampler", "random degree typed none", "Draw uniformly, by degree, by type, or not at all."),
    choice("--corruption-scheme", "t h ht", "Replace tails, heads, or half of each."),
    *DRAWING,
    number("--seed", "For the order, the negatives, and the sharding of raw files.", 0, minimum=0),
]
PLAIN = [
    number("--batch-size", "With --plain: triples in a batch.", 1024),
    text(
        "--neighbors N,...",
        "With --plain: add a subgraph with this many edges for each node at each hop, or all for -1.",
        _numbers(int, "a whole number for each hop, as 15,10 does"),
    ),
]
LAYOUT = choice("--layout", "bess global ipu", "For sharded tables, global ids, or PopTorch.")
_FOR_SHARDS = ("n_shard", "partition_mode", "sampler", "shard_bs", "batches_per_step", "local_sampling")
NOT_PLAIN = [*(each for each in SAMPLING if each.name in _FOR_SHARDS), LAYOUT]
RING = [
    number("--buffer-size", "Slots in the ring.", 16),
    number("--buffer-bytes", "The most memory that the ring may take: 1 GiB, or less in a small container."),
]
LOADING = [
    number("--actors num_actors", "0 works in this process. By default one a shard, or 4 if plain.", minimum=0),
    switch("--shuffle/--no-shuffle", "Take the triples in a new order each epoch.", default=True),
    *RING,
    click.Option(
        ["--timeout"], metavar="SECONDS", default=300.0, show_default=True, help="How long to wait for a step."
    ),
]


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


_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_VALUE = rf"True|False|\(.*?\)|\[.*?\]|\{{.*?\}}|{_QUOTED}|\d+"
# Quoted text comes from the user's files or their names, so it is matched only to be passed over.
_KEYWORD = re.compile(rf"(?<!\w)(?:{_QUOTED})|(?<![\w/.-])(?P<name>\w+)(?P<equals>=(?P<value>{_VALUE})?)?")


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
