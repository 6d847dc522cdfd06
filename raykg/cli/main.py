"""The `raykg` command: its subcommands, and how it ends.

Subcommands import NumPy, torch and Ray only once they run, so that `--help` is instant.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import click

from raykg import __version__
from raykg.cli import flags, terminal
from raykg.cli.inspect import inspect
from raykg.cli.prepare import prepare
from raykg.cli.run import run
from raykg.cli.save import save

_INTERRUPTED = 130  # what a shell reports for Ctrl-C


@click.group(
    commands=[run, prepare, save, inspect],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """A data loader for knowledge-graph-embedding training, on Ray."""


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
