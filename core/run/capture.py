"""A clean copy of what an attempt prints."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from milepost.core.store.plain_data.redaction import redact_text

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f]")
_MAX_LINE = 2**16


def clean(text: str) -> str:
    """`text` as a terminal would leave it, without colours, redrawn progress bars or credentials."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join(redact_text(_ESCAPES.sub("", line)) for line in lines)


class OutputCapture:
    """Copies `sys.stdout` and `sys.stderr`, line by line, to a file that is named later.

    The file descriptors are left alone: a pipe in their place would outlive the run in its worker processes.
    """

    def __init__(self) -> None:
        self._early: list[str] | None = []
        self._path: Path | None = None
        self._tees: dict[str, _Tee] = {}

    def start(self) -> None:
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is not None:
                self._tees[name] = _Tee(getattr(sys, name), self)
                setattr(sys, name, self._tees[name])

    def write_to(self, path: Path) -> None:
        early, self._early, self._path = self._early, None, path
        self.record("".join(early or ()))

    def record(self, lines: str) -> None:
        if self._early is not None:
            self._early.append(lines)
        elif self._path is not None:
            # The journal reports a folder that cannot be written; a print must not be where that surfaces.
            with suppress(OSError), open(self._path, "a", encoding="utf-8", errors="replace") as file:
                file.write(clean(lines))

    def stop(self) -> None:
        for name, tee in self._tees.items():
            if clean(tee.unfinished):
                self.record(tee.unfinished + "\n")
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
        self._early = self._path = None


class _Tee:
    def __init__(self, stream: TextIO, capture: OutputCapture) -> None:
        self.stream = stream
        self.unfinished = ""
        self._capture = capture

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):  # Losing whoever was reading must not end training.
            self.stream.write(text)
        lines, newline, rest = (self.unfinished + text).rpartition("\n")
        self.unfinished = rest[max(rest.rstrip("\r").rfind("\r"), 0) :][-_MAX_LINE:]
        if newline:
            self._capture.record(lines + newline)
        return len(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
