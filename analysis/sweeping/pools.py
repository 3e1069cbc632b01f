"""Where trials are launched: what a sweep needs of such a place, and the one that is this machine."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self

from milepost.analysis.driving.driver import Driver, Job
from milepost.core.store.orders import SweepOrder
from milepost.core.store.plain_data.redaction import redact_text

_MAX_LINE = 500


class Work(NamedTuple):
    command: Sequence[str]
    order: SweepOrder
    variables: Mapping[str, str]


class Exit(NamedTuple):
    trial: str
    code: int | None  # None if the launch has vanished.
    lines: list[str]  # The last that it printed, without secrets.


class Pool(Protocol):
    """Leaving its `with` block stops what still runs."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...
    def has_room(self, work: Work) -> bool: ...

    def start(self, work: Work) -> str | None:
        """Returns an id, if the launch can outlive this process."""

    def adopt(self, trial: str, job: str) -> bool:
        """Wait for a launch that an earlier process has started. False if this pool cannot."""

    def wait(self) -> Exit: ...


class LocalPool:
    def __init__(self, jobs: int) -> None:
        self._driver = Driver(jobs)
        self._running: dict[Job, tuple[str, IO[bytes]]] = {}
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(self._driver)
        return self

    def __exit__(self, *details: object) -> None:
        with self._exits:
            for _, output in self._running.values():
                output.close()

    def has_room(self, work: Work) -> bool:
        return self._driver.has_room(Job(work.command, None))

    def start(self, work: Work) -> None:
        # A script may print its secrets, so this file has no name. The run keeps the output without them.
        output = tempfile.TemporaryFile()  # noqa: SIM115  # Until the command has ended.
        job = Job(work.command, Path(f"/dev/fd/{output.fileno()}"), work.order, work.variables)
        self._running[job] = work.order.trial, output
        self._driver.start(job)

    def adopt(self, trial: str, job: str) -> bool:
        return False

    def wait(self) -> Exit:
        ended = self._driver.wait()
        trial, output = self._running.pop(ended.job)
        with output:
            return Exit(trial, ended.code, [redact_text(line)[:_MAX_LINE] for line in ended.last_lines()])
