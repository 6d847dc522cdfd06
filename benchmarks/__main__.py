"""`python -m benchmarks`

A benchmark is a module with `run(scale)`, which returns its tables. `run` is called before Ray starts, so that peers
can fork and have the cores to themselves. The tables are drawn afterwards, so a generator of them can use Ray.
"""

from __future__ import annotations

import importlib
import itertools
from pathlib import Path

import click

from benchmarks.harness.machine import describe_machine
from benchmarks.harness.scale import SMALLEST, Scale
from raykg.local_ray import local_ray

NAMES = (
    "plain",
    "throughput",
    "pykeen",
    "filter",
    "padding",
    "reading",
    "pace",
    "evaluation",
    "neighbors",
    "step",
    "by_hand",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--scale",
    type=click.FloatRange(min=SMALLEST),
    default=1.0,
    help="Multiplies the size of the data and the time spent measuring. The targets are set for 1.",
)
@click.option(
    "--pyg",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="A Python that has PyG and pyg-lib, for `neighbors`. Without it, that runs only if it is named.",
)
def main(names: tuple[str, ...], scale: float, pyg: Path | None) -> None:
    """Runs the named benchmarks, or all of them, and prints Markdown tables."""
    names = names or tuple(name for name in NAMES if pyg or name != "neighbors")
    options = {"neighbors": {"pyg": pyg}}
    click.echo(f"{describe_machine()}. Scale {scale:g}.")
    reports = [
        importlib.import_module(f"benchmarks.{name}").run(Scale(scale), **options.get(name, {})) for name in names
    ]
    with local_ray():
        for table in itertools.chain.from_iterable(reports):
            click.echo(f"\n{table}")


if __name__ == "__main__":
    main()
