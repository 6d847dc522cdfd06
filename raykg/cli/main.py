"""The `raykg` command: its subcommands, and how it ends.

Subcommands import NumPy, torch and Ray only once they run, so that `--help` is instant.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import click

from raykg import __version__
from raykg.cli import flags, graphs, terminal
from raykg.cli.terminal import count, report

_INTERRUPTED = 130  # what a shell reports for Ctrl-C
_DATA = click.Argument(["data"], required=False)
_INPUT_AND_OUT = [click.Argument(["source"], metavar="INPUT"), click.Argument(["out"])]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """A data loader for knowledge-graph-embedding training, on Ray."""


@commands.command(
    params=[
        _DATA,
        flags.number("--epochs", "Epochs to serve.", 1),
        flags.switch("--plain", "Serve TripleLoader's flat batches, for one whole table, in place of sharded ones."),
        *[*flags.PLAIN, *flags.SAMPLING, flags.LAYOUT, *flags.LOADING, *flags.READING],
    ]
)
def run(**given: Any) -> None:
    """Serve epochs from Ray actors, check them and time them.

    DATA is a store, a file of triples, a folder with train, valid and test, or a glob. Without it, a small generated
    graph is served. Batches are sharded, unless --plain is given.
    """
    from raykg.cli.run import serve

    serve(SimpleNamespace(**given))


@commands.command(
    params=[
        *_INPUT_AND_OUT,
        flags.number("--shards n_shard", "Devices to split the entities over.", required=True),
        *[*flags.SPLITTING, *flags.READING],
    ]
)
def prepare(source: str, out: str, **settings: Any) -> None:
    """Shard a graph once, on Ray, into a store that actors open themselves.

    INPUT is a file of triples, a folder with train, valid and test, or a glob. OUT is a new or empty folder. Either may
    be a URI, such as s3://bucket/path.
    """
    from raykg.store.prepare import Preparation

    preparation = Preparation(source, out, **settings)
    with terminal.reported_ray():
        started = time.perf_counter()
        store = preparation.run()
        seconds = time.perf_counter() - started
    graphs.report_contents(source, store)
    if settings["drop_duplicates"]:
        report("Removed", count(store.n_duplicates_removed, "duplicate"))
    sizes = f"{count(store.sharding.n_shard, 'shard')}, {terminal.in_units(store.nbytes)}"
    report("Store", f"{graphs.display_name(out)}: {sizes}, in {seconds:.1f} s")


@commands.command(params=[*_INPUT_AND_OUT, *flags.SPLITTING, *flags.READING])
def save(source: str, out: str, **options: Any) -> None:
    """Read a graph into memory, and save it with its ids as Parquet.

    INPUT and OUT are as for `raykg prepare`. Every command takes OUT as its data, or as its --vocabulary.
    """
    dataset = graphs.read_dataset(source, **options)
    dataset.save(out)
    graphs.report_contents(source, dataset)
    report("Saved", graphs.display_name(out))


@commands.command(
    params=[
        _DATA,
        flags.switch("--json as_json", "Print JSON in place of the table."),
        flags.text("--plot FILE", "Draw the blocks and the degrees in this PNG, SVG or PDF file."),
        *[*flags.SAMPLING, *flags.RING, *flags.READING],
    ]
)
def inspect(**given: Any) -> None:
    """Report counts, columns, duplicates, leakage, balance and memory.

    DATA is as for `raykg run`, whose flags say which run the padding and the memory are worked out for.
    """
    from raykg.cli.inspect import present

    present(SimpleNamespace(**given))


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    command = commands.commands.get(arguments[0], commands) if arguments else commands

    def complain(kind: str, message: object) -> None:
        terminal.complain(kind, flags.in_flags(str(message), command.params))

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            return commands.main(arguments or ["--help"], "raykg", standalone_mode=False) or 0
    except click.Abort:
        return _INTERRUPTED
    except click.ClickException as error:
        terminal.complain("error", error.format_message())
        return error.exit_code
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        complain("error", _explain(error))
        return 1


def _explain(error: BaseException) -> str:
    # Ray wraps an actor's exception in one whose message is the whole traceback.
    error = getattr(error, "cause", None) or error
    speaks_for_itself = isinstance(error, (ValueError, TypeError, OSError, RuntimeError)) and str(error)
    return str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
