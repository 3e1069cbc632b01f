"""The `milepost` command. Each command imports what it needs when it runs, so the light ones start quickly."""

import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from milepost.cli import (
    check,
    checkpoints,
    curves,
    database,
    diff,
    figures,
    housekeeping,
    importing,
    replay,
    runs,
    scoring,
    sweep,
    upkeep,
)
from milepost.cli.options import Root
from milepost.cli.output import printable, warn
from milepost.core.errors import MilepostError, UnnamedClassError, UsageError
from milepost.core.notices import logger

__all__ = ["main"]

# Typer's own tracebacks can show local variables, such as a URL with its password.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    runs.ls,
    runs.show,
    curves.curves,
    figures.plot,
    figures.report,
    figures.view,
    diff.diff,
    upkeep.verify,
    checkpoints.export,
    checkpoints.sample,
    housekeeping.tag,
    housekeeping.note,
    housekeeping.mv,
    housekeeping.rm,
    upkeep.pin,
    upkeep.gc,
    database.sync,
    database.board,
):
    app.command()(command)
app.command("import")(importing.import_)
app.command("eval")(scoring.evaluate)
app.command()(scoring.ema)
app.command(context_settings={"allow_interspersed_args": False})(check.check)
app.command()(sweep.sweep)
app.command()(replay.replay)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _before_command(context: typer.Context, root: Root = None) -> None:
    """Look at runs, draw their curves and use their checkpoints."""
    context.obj = root
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command line and exit: with 0 when done, 2 after bad usage or an unknown name, else 1."""
    try:
        with _messages_made_printable():
            code = app(arguments, prog_name="milepost", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        code = 141  # As a shell reports SIGPIPE, which Windows has no name for.
    except UnnamedClassError as error:
        if arguments is None:
            arguments = sys.argv[1:]
        words = ["milepost", *arguments, *error.options]
        warn(f"error: {error}. If you trust that code, name it:")
        print(f"  {printable(shlex.join(words))}", file=sys.stderr)
        code = error.exit_code
    except MilepostError as error:
        warn(f"error: {error}")
        code = error.exit_code
    except OSError as error:
        warn(f"error: {error}")
        code = 1
    except typer.TyperException as error:  # A bad command line. Typer itself would echo a password in it.
        message = error.format_message()
        if not message.endswith((".", "?")):
            message += "."
        warn(f"error: {message} See `milepost --help`.")
        code = UsageError.exit_code
    sys.exit(code or 0)


@contextmanager
def _messages_made_printable() -> Iterator[None]:
    """What the library says may quote a stranger's run or a URL, so it gets the same care as a command's own lines."""
    logger.addFilter(_make_printable)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


def _show_warning(message: Warning | str, *details: Any, **named: Any) -> None:
    warn(f"warning: {message}")
