"""The `milepost` logger, through which the library says everything that is not an error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

logger = logging.getLogger("milepost")

# The first rank speaks for all. Pass this as `extra` for what only one of them may know.
EVERY_RANK = {"every_rank": True}

_rank = 0


def set_rank(rank: int) -> int:
    """Tell the logger which rank this process is. Returns what it took it for before."""
    global _rank
    before = _rank
    _rank = rank
    return before


@contextmanager
def silenced() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _is_for_this_rank(record: logging.LogRecord) -> bool:
    if _rank == 0:
        return True
    record.msg = f"(rank {_rank}) {record.msg}"
    return "every_rank" in vars(record)


class _TerminalHandler(logging.Handler):
    """Shows a message unless the program's own handlers will. Python's last resort would drop the resume command."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None or _root_shows(record):
            return
        level = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError, ValueError):  # The terminal may be gone.
            sys.stderr.write(f"milepost: {level}{self.format(record)}\n")
            sys.stderr.flush()


def _root_shows(record: logging.LogRecord) -> bool:
    return logger.propagate and any(
        isinstance(handler, logging.StreamHandler) and record.levelno >= handler.level and _is_terminal(handler.stream)
        for handler in logging.getLogger().handlers
    )


def _is_terminal(stream: Any) -> bool:
    """A stream that has been wrapped since the handler was made still has the descriptor."""
    if stream in (sys.stdout, sys.stderr):
        return True
    try:
        return stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):  # It is no file, or has been closed.
        return False


logger.addFilter(_is_for_this_rank)
logger.addHandler(_TerminalHandler())
if logger.level == logging.NOTSET:  # The program may have chosen a level before it imported Milepost.
    logger.setLevel(logging.INFO)
