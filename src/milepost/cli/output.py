"""Printing lines, tables and JSON, in which users' text stays text and credentials stay hidden."""

import json
import math
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.record_files import indented

_STATUS_STYLES = {
    "RUNNING": "cyan",
    "COMPLETED": "green",
    "INTERRUPTED": "yellow",
    "WENT BACK": "blue",
    "FAILED": "red",
    "DEAD": "red",
    "UNREADABLE": "red",
}
_VERDICT_STYLES = {"verified": "green", "close": "yellow", "diverged": "red"}
_STYLES = {"status": _STATUS_STYLES, "verdict": _VERDICT_STYLES}  # By column.
_NUMBER_COLUMNS = ("step", "attempts", "incidents", "points", "from", "to")
_MAX_FOLDED_ROWS = 200  # Rich's layout is too slow for long lists.
_SHORT_CELL = 40
_MAX_PADDED = 80  # A wider cell juts out of its column, so that it does not widen every other row.
_LEAST_FOLDED = 6


def printable(text: str) -> str:
    """`text` without credentials, and with what a terminal would obey or cannot encode spelled out."""
    text = redact(text)
    if not text.isprintable():
        text = "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(printable(line))


def warn(line: str) -> None:
    print(f"milepost: {printable(line)}", file=sys.stderr, flush=True)


@contextmanager
def quoting_failed_launch() -> Iterator[None]:
    """Before the error about a user's command, show the last lines that it printed."""
    from milepost.analysis.driving.driver import LaunchError

    try:
        yield
    except LaunchError as error:
        for line in error.lines:
            say(f"  | {line}")
        raise


def brief(value: Any) -> str:
    """A value for a table: nothing for None, and six digits of a float."""
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def shortened(text: str) -> str:
    """The start of a text, for a table in which every row is to stay one short line."""
    if len(text) <= _SHORT_CELL and text.isascii() and text.isprintable() and redact(text) == text:
        return text

    from rich.cells import cell_len, set_cell_size

    # Credentials go first, since they cannot be recognised in a URL that is cut off.
    text = printable(redact(text)[: _SHORT_CELL + 1])
    if max(len(text), cell_len(text)) <= _SHORT_CELL:
        return text
    return set_cell_size(text, _SHORT_CELL - 3).rstrip() + "..."


def local_time(seconds: float | None) -> str:
    try:
        return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return str(seconds)


def print_json(data: Any) -> None:
    """JSON has no NaN or infinity, so they become the strings that Python's `float` and JavaScript's `Number` read."""

    def strict(value: Any) -> Any:
        if isinstance(value, str):
            return redact(value)
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return json.dumps(value)
        return value

    print(indented(strict(data), 2, default=str))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], *, header: bool = True, whole: Collection[str] = ()
) -> None:
    """Nothing is cut off: a terminal folds the long cells of a short table, and otherwise each row is one line.

    The columns in `whole` are never folded.
    """
    shown = cache(printable)  # Most cells of a long table are repeated.
    lines = [[shown(brief(value)) for value in row] for row in rows]
    if sys.stdout.isatty() and len(lines) <= _MAX_FOLDED_ROWS:
        _print_folded(columns, lines, whole, header=header)
    else:
        _print_aligned(columns, [list(map(printable, columns)), *lines] if header else lines)


def _print_aligned(columns: Sequence[str], lines: list[list[str]]) -> None:
    from rich.cells import cell_len

    padded = []
    for name, cells in zip(columns, zip(*lines, strict=True), strict=False):  # There may be no lines.
        lengths = {cell: len(cell) if cell.isascii() else cell_len(cell) for cell in set(cells)}
        width = max((length for length in lengths.values() if length <= _MAX_PADDED), default=0)
        pad = str.rjust if name in _NUMBER_COLUMNS else str.ljust
        texts = {cell: pad(cell, width + len(cell) - length) for cell, length in lengths.items()}
        padded.append(map(texts.__getitem__, cells))
    if lines:
        print("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


def _print_folded(columns: Sequence[str], lines: list[list[str]], whole: Collection[str], *, header: bool) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=header)
    least_width = 0
    for index, name in enumerate(columns):
        table.add_column(
            Text(printable(name)),
            overflow="fold",
            no_wrap=name in whole,
            justify="right" if name in _NUMBER_COLUMNS else "left",
        )
        widest = max(cell_len(line[index]) for line in (columns, *lines))
        least_width += 2 + (widest if name in whole else min(widest, _LEAST_FOLDED))
    for line in lines:
        cells = zip(columns, line, strict=True)
        table.add_row(*(Text(cell, _STYLES.get(name, {}).get(cell, "")) for name, cell in cells))
    console = Console()
    console.width = max(console.width, least_width)  # Rich drops the columns that it has no room for.
    with console.capture() as captured:
        console.print(table)
    for text in captured.get().splitlines():
        print(text.rstrip())
