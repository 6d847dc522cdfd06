"""From DATA and the reader's flags to a dataset."""

from __future__ import annotations

import csv
from typing import Any

import click

import raykg
from raykg.cli import flags


def _split(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def _name_or_position(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _column(context: click.Context, flag: click.Parameter, text: str | None) -> str | int | None:
    return None if text is None else _name_or_position(text)


def _columns(context: click.Context, flag: click.Parameter, text: str | None) -> list[str | int] | None:
    return None if text is None else list(map(_name_or_position, _split(text)))


def _extra(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[str, str | int] | None:
    extra: dict[str, str | int] = {}
    for name, _, column in (entry.partition("=") for text in texts for entry in _split(text)):
        if name in extra or (name.isdecimal() and not column):
            raise click.BadParameter("give each column a name of its own, as time=3,weight=4 does.")
        extra[name] = _name_or_position(column or name)
    return extra or None


def _delimiter(context: click.Context, flag: click.Parameter, text: str | None) -> str | None:
    return "\t" if text == r"\t" else text


def _header(context: click.Context, flag: click.Parameter, text: str | None) -> bool | int | None:
    if text is None:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.isdecimal():
        raise click.BadParameter(f"{text!r} is not true, false or the number of the header's line.")
    return int(text)


def _id_spaces(context: click.Context, flag: click.Parameter, text: str | None) -> list[str] | bool | None:
    if text is None:
        return None
    return False if text.lower() == "false" else _split(text)


def _date_format(context: click.Context, flag: click.Parameter, text: str | None) -> str | bool | None:
    return False if text and text.lower() == "false" else text


def _names(context: click.Context, flag: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else _split(text)


READER_FLAGS = [
    flags.flag(
        "--format",
        metavar="NAME",
        help="tsv, csv, parquet, arrow, jsonl, ntriples, nquads, turtle, trig, rdfxml, npy, openke, dglke, libkge, ogb "
        "or wikikg90mv2. By default, it follows from the files' names.",
    ),
    flags.flag(
        "--columns",
        metavar="H,R,T",
        callback=_columns,
        help="Head, relation and tail, by name or by position from 0. An edge list has just head and tail.",
    ),
    flags.flag(
        "--delimiter",
        metavar="CHAR",
        callback=_delimiter,
        help=r"The character between fields; \t is a tab, and whitespace is any run of spaces and tabs.",
    ),
    flags.flag(
        "--header",
        metavar="[true|false|LINE]",
        callback=_header,
        help="Whether the first row is a header, or the header's line. By default, known names make one.",
    ),
    flags.flag("--encoding", metavar="NAME", default="utf-8", help="The files' text encoding."),
    flags.switch("--skip-bad-rows", help="Leave out rows with missing, empty or extra fields."),
    flags.switch("--keep-literals", help="Make entities of RDF literals, whose triples are otherwise left out."),
    flags.flag("--entity-types", metavar="PATH", help="A node table with each entity's label and type."),
    flags.flag(
        "--type-columns",
        metavar="H,T",
        callback=_columns,
        help="The columns with the head's type and the tail's; with --entity-types, its label and type columns.",
    ),
    flags.switch("--ragged", help="Let rows have any number of fields after those that are read."),
    flags.flag(
        "--truth-column",
        metavar="COLUMN",
        callback=_column,
        help="A column with 1 for a true triple, and -1 or 0 for a false one, which is left out.",
    ),
    flags.flag(
        "--integers",
        type=click.Choice(["ids", "labels"]),
        help="Whether triples of integers hold ids, which are kept, or labels, which get new ids.",
    ),
    flags.flag(
        "--id-spaces",
        metavar="[H,T|false]",
        callback=_id_spaces,
        help="The kinds of heads and tails that are numbered apart, as in user,item; or false for one numbering.",
    ),
    flags.switch("--new-relations", help="Let a split without a header have only relations that train lacks."),
    flags.flag(
        "--decimal",
        type=click.Choice([".", ","]),
        help="The decimal mark in extra columns. With it, numbers may also have marks between their thousands.",
    ),
    flags.flag(
        "--date-format",
        metavar="[FORMAT|false]",
        callback=_date_format,
        help="A strptime format for the dates in extra columns, such as %d/%m/%Y; or false to keep them as text.",
    ),
    flags.flag(
        "--text-columns",
        metavar="NAME,...",
        callback=_names,
        help="The extra columns to keep as text, although they look like numbers or dates.",
    ),
    flags.switch("--drop-duplicates", help="Keep only the first of equal triples within each split."),
    flags.flag(
        "--extra",
        metavar="NAME[=COLUMN],...",
        multiple=True,
        callback=_extra,
        help="Further columns to keep, by name or by position from 0, as in time=3,weight=confidence.",
    ),
    flags.flag("--vocabulary", metavar="PATH", help="An earlier store or saved dataset, whose labels keep their ids."),
    flags.choice("--unknown", of=["add", "error", "skip"], help="What to do about labels that --vocabulary lacks."),
]


def read_dataset(data: str | None, **more: Any) -> raykg.KGDataset:
    """The files at `data`, read as the running command's flags say; or without `data`, the generated graph."""
    from raykg.ingest.growth import warn_of_unknown
    from raykg.readers.interface import warn_of_skipped
    from raykg.store.store import opened_if_store

    if data is None:
        flags.refuse(READER_FLAGS, "without DATA")
        return raykg.generated_graph()
    options = {**flags.values_of(READER_FLAGS), **more}
    dataset = raykg.KGDataset.read(data, vocabulary=opened_if_store(options.pop("vocabulary")), **options)
    warn_of_skipped(dataset.skipped_rows, dataset.skipped_literals, dataset.skipped_false)
    warn_of_unknown(dataset.skipped_unknown)
    return dataset
