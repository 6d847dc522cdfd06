"""`raykg prepare`: make a store."""

from __future__ import annotations

import time
from typing import Any

import click

from raykg.cli import flags
from raykg.cli.cluster import reported_ray
from raykg.cli.graphs import describe, describe_splits, display_name, report_columns
from raykg.cli.reading import READER_FLAGS
from raykg.cli.terminal import count, in_units, report


def _shares(context: click.Context, flag: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(share) for share in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not three numbers, such as 0.9,0.05,0.05.") from None


SHARES = flags.flag(
    "--split",
    metavar="TRAIN,VALID,TEST",
    callback=_shares,
    help="Split the triples at random in these shares, keeping every entity and relation in train.",
)
_FLAGS = [
    flags.number("--shards", "n_shard", required=True, help="Devices to split the entities over."),
    flags.number("--seed", minimum=0, default=0, help="For the sharding, and for --split."),
    SHARES,
]


@click.command(params=[click.Argument(["source"], metavar="INPUT"), click.Argument(["out"]), *_FLAGS, *READER_FLAGS])
def prepare(source: str, out: str, **settings: Any) -> None:
    """Shard a graph once, on Ray, into a store that actors open themselves.

    INPUT is a file of triples, a folder with train, valid and test, or a glob. OUT is a new or empty folder. Either may
    be a URI, such as s3://bucket/path.
    """
    from raykg.store.prepare import Preparation

    preparation = Preparation(source, out, **settings)
    with reported_ray():
        started = time.perf_counter()
        store = preparation.run()
        seconds = time.perf_counter() - started
    report("Graph", f"{display_name(source)}: {describe(store)}")
    report("Triples", describe_splits(store))
    report_columns(store)
    if settings["drop_duplicates"]:
        report("Removed", count(store.n_duplicates_removed, "duplicate"))
    size = in_units(store.nbytes)
    report("Store", f"{display_name(out)}: {count(store.sharding.n_shard, 'shard')}, {size}, in {seconds:.1f} s")
