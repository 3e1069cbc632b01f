"""A clean copy of what an attempt prints, and printing that outlives its reader."""

import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from milepost.core.store.plain_data.redaction import redact_text

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f]")
_MAX_LINE = 2**16
_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # A closed pipe, terminal or socket.


def clean(text: str) -> str:
    """`text` as a terminal would leave it, without colours, redrawn progress bars or credentials."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join(redact_text(_ESCAPES.sub("", line)) for line in lines)


class OutputCapture:
    """Stands in for `sys.stdout` and `sys.stderr` until `stop`. With `keep`, it holds their lines for `send_to`.

    The file descriptors are left alone: a pipe in their place would outlive the run in its worker processes.
    """

    def __init__(self, *, keep: bool) -> None:
        self._held: list[str] = []
        self._store: Callable[[str], None] | None = self._held.append if keep else None
        self._stdout = _Tee(sys.stdout, self._record)
        self._stderr = _Tee(sys.stderr, self._record)
        # Without a console, the streams are None.
        if sys.stdout is not None:
            sys.stdout = self._stdout
            _redirect_handlers(self._stdout.stream, self._stdout)
        if sys.stderr is not None:
            sys.stderr = self._stderr
            _redirect_handlers(self._stderr.stream, self._stderr)

    def send_to(self, store: Callable[[str], None]) -> None:
        self._store = store
        store("".join(self._held))
        self._held.clear()

    def stop(self) -> None:
        for tee in (self._stdout, self._stderr):
            if tee.stream is None:
                continue
            if clean(tee.unfinished):
                self._record(tee.unfinished + "\n")
            with suppress(OSError, ValueError):
                tee.flush()  # Or Python would find the reader gone as it exits, and change the exit code to 120.
            tee.is_stopped = True
            _redirect_handlers(tee, _in_use(tee))
        sys.stdout = _in_use(sys.stdout)
        sys.stderr = _in_use(sys.stderr)
        self._store = None

    def _record(self, lines: str) -> None:
        store = self._store
        if store is not None:
            store(clean(lines))


def _in_use(stream: Any) -> Any:
    """Two runs may close in either order, so a stopped tee can lie beneath one that goes on."""
    while isinstance(stream, _Tee) and stream.is_stopped:
        stream = stream.stream
    return stream


def _redirect_handlers(old: Any, new: Any) -> None:
    """A `logging` handler holds on to the stream that it was made with."""
    root = logging.getLogger()
    for logger in [root, *root.manager.loggerDict.values()]:
        if isinstance(logger, logging.PlaceHolder):
            continue
        for handler in logger.handlers:
            # Some handlers have `stream` as a property that looks at `sys` each time, and need no help.
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.stream = new


class _Tee:
    def __init__(self, stream: Any, record: Callable[[str], None]) -> None:
        self.stream = stream
        self.unfinished = ""
        self.is_stopped = False
        self._record = record

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
        except OSError as error:
            self._outlive_reader(error)
        lines, newline, rest = (self.unfinished + text).rpartition("\n")
        # Of a line that is redrawn, only the newest drawing counts.
        redrawn_at = max(rest.rstrip("\r").rfind("\r"), 0)
        self.unfinished = rest[redrawn_at:][-_MAX_LINE:]
        if newline:
            self._record(lines + newline)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError as error:
            self._outlive_reader(error)

    def _outlive_reader(self, error: OSError) -> None:
        """Send all further output to nowhere, also what is buffered, printed by C code or printed after the run."""
        if error.errno not in _READER_IS_GONE:
            raise error
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
