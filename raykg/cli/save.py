"""`raykg save`: read a graph once, and keep it with its ids."""

from __future__ import annotations

from typing import Any

import click

from raykg.cli import flags
from raykg.cli.graphs import describe, describe_splits, display_name, report_columns
from raykg.cli.prepare import SHARES
from raykg.cli.reading import READER_FLAGS, read_dataset
from raykg.cli.terminal import report

_FLAGS = [SHARES, flags.number("--seed", minimum=0, default=0, help="For --split.")]


@click.command(params=[click.Argument(["source"], metavar="INPUT"), click.Argument(["out"]), *_FLAGS, *READER_FLAGS])
def save(source: str, out: str, split: list[float] | None, seed: int, **_: Any) -> None:
    """Read a graph into memory, and save it with its ids as Parquet.

    INPUT and OUT are as for `raykg prepare`. Every command takes OUT as its data, or as its --vocabulary.
    """
    dataset = read_dataset(source, split=split, seed=seed)
    dataset.save(out)
    report("Graph", f"{display_name(source)}: {describe(dataset)}")
    report("Triples", describe_splits(dataset))
    report_columns(dataset)
    report("Saved", display_name(out))
