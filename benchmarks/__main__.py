"""`python -m benchmarks`

A benchmark is a module with `run(scale)`, which returns its tables. `run` is called before Ray starts, so that peers
can fork and have the cores to themselves. The tables are drawn afterwards, so a generator of them can use Ray.
"""

from __future__ import annotations

import importlib
import itertools

import click

from benchmarks.harness.machine import describe_machine
from benchmarks.harness.scale import SMALLEST, Scale
from raykg.local_ray import local_ray

NAMES = ("plain", "throughput", "pykeen", "filter", "padding", "reading", "pace", "evaluation")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--scale",
    type=click.FloatRange(min=SMALLEST),
    default=1.0,
    help="Multiplies the size of the data and the time spent measuring. The targets are set for 1.",
)
def main(names: tuple[str, ...], scale: float) -> None:
    """Runs the named benchmarks, or all of them, and prints Markdown tables."""
    click.echo(f"{describe_machine()}. Scale {scale:g}.")
    reports = [importlib.import_module(f"benchmarks.{name}").run(Scale(scale)) for name in names or NAMES]
    with local_ray():
        for table in itertools.chain.from_iterable(reports):
            click.echo(f"\n{table}")


if __name__ == "__main__":
    main()
