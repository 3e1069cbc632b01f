"""The `milepost` command. Each command imports what it needs when it runs, so the light ones start quickly."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from milepost.cli import checkpoints, curves, database, diff, figures, runs, scoring, upkeep
from milepost.cli.options import Root
from milepost.cli.output import warn
from milepost.core.errors import MilepostError

__all__ = ["main"]

# Typer's own tracebacks can show local variables, such as a URL with its password.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    runs.ls,
    runs.show,
    curves.curves,
    figures.plot,
    figures.report,
    diff.diff,
    upkeep.verify,
    checkpoints.export,
    checkpoints.sample,
    upkeep.pin,
    upkeep.gc,
    database.sync,
    database.board,
):
    app.command()(command)
app.command("eval")(scoring.evaluate)
app.command()(scoring.ema)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _before_command(context: typer.Context, root: Root = None) -> None:
    """Look at runs, draw their curves and use their checkpoints."""
    context.obj = root
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command line and exit: with 0 when done, 2 after bad usage or an unknown name, else 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = app(arguments, prog_name="milepost", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        code = 141  # As a shell reports SIGPIPE, which Windows has no name for.
    except (MilepostError, OSError) as error:
        warn(f"error: {error}")
        code = error.exit_code if isinstance(error, MilepostError) else 1
    except Exception as error:
        # A bad command line. Typer's versions share no public class for it, and would echo a password in it.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
        warn(f"error: {message}{'' if message.endswith(('.', '?')) else '.'} See `milepost --help`.")
        code = 2
    sys.exit(code or 0)


def _show_warning(message: Warning | str, *details: Any, **named: Any) -> None:
    warn(f"warning: {message}")
