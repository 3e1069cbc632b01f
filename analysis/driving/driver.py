"""Running a user's commands side by side, so that none outlives the process that drives them."""

import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from milepost.core.errors import MilepostError, UsageError, require_whole
from milepost.core.store.orders import Order, order_variable

# torchrun reads these as its options, and takes a free port. An older one would always take the same.
TORCHRUN_ON_FREE_PORT = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
_SHOWN_LINES = 20
_POLL_SECONDS = 0.02
_RANKS_OPTION = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes)[= ](\w+)")


@dataclass(frozen=True, eq=False)
class Job:
    command: Sequence[str]
    log: Path | None  # Its output is appended to this file, or else goes where that of this process does.
    order: Order | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    gpus: int | None = None  # By default one, or as many as its launcher's options give it ranks.
    until: Path | None = None  # It is killed once this file exists.


class Ended(NamedTuple):
    job: Job
    code: int  # After a signal, 128 and its number, as in a shell.

    def last_lines(self) -> list[str]:
        if self.job.log is None:
            return []
        with open(self.job.log, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 65536, 0))
            return log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:]


class LaunchError(MilepostError):
    """A command ended before its work was done. `lines` are the last that it printed."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__(message)
        self.lines = lines


class _Running(NamedTuple):
    job: Job
    keeper: "subprocess.Popen[bytes]"
    gpus: list[str]


class Driver:
    """Runs up to `jobs` commands at a time, each on GPUs of its own where there are some. Use it in a `with` block.

    Ctrl-C and SIGTERM leave the block. What still runs then gets SIGTERM, and `patience` seconds to save and stop,
    which a second signal cuts short. If this process is killed, so are the commands.
    """

    def __init__(self, jobs: int = 1, *, patience: float = math.inf) -> None:
        self._jobs = require_whole("--jobs", jobs, 1)
        self._patience = patience
        self._gpus = visible_gpus() if jobs > 1 else []  # A command that runs alone sees them all.
        self._running: list[_Running] = []
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, _leave)
            self._exits.callback(signal.signal, signal.SIGTERM, before)
        return self

    def __exit__(self, *details: object) -> None:
        with self._exits:
            for running in self._running:
                self._exits.callback(_end_all_of, running.keeper)
                if self._patience:  # Or a `finally` block could begin to write a file, only to be killed.
                    running.keeper.terminate()
            deadline = time.monotonic() + self._patience
            while time.monotonic() < deadline and any(one.keeper.poll() is None for one in self._running):
                time.sleep(_POLL_SECONDS)

    @property
    def running(self) -> list[Job]:
        return [one.job for one in self._running]

    def has_room(self, job: Job) -> bool:
        return len(self._running) < self._jobs and self._gpus_needed(job) <= len(self._free_gpus())

    def start(self, job: Job) -> None:
        """Call it only when there is room."""
        if shutil.which(job.command[0]) is None:
            raise UsageError(f"cannot run {job.command[0]!r}: there is no such program, or it is not executable")
        gpus = self._free_gpus()[: self._gpus_needed(job)]
        sys.stdout.flush()
        with ExitStack() as files:
            output = None
            if job.log is not None:
                output = files.enter_context(open(job.log, "ab"))
            keeper = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("keeper.py")), *job.command],
                env=self._environment(job, gpus),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Else Ctrl-C would reach it twice, and a second signal means not to save.
            )
        self._running.append(_Running(job, keeper, gpus))

    def wait(self) -> Ended:
        """The next of the running commands to end."""
        assert self._running
        while True:
            for running in self._running:
                until = running.job.until
                if running.keeper.poll() is not None or (until is not None and until.exists()):
                    _end_all_of(running.keeper)
                    code = running.keeper.returncode
                    self._running.remove(running)
                    if code < 0:
                        code = 128 - code
                    return Ended(running.job, code)
            time.sleep(_POLL_SECONDS)

    def run(self, jobs: Iterable[Job]) -> Iterator[Ended]:
        """Start the jobs in their order, and give each as it ends."""
        for job in jobs:
            while not self.has_room(job):
                yield self.wait()
            self.start(job)
        while self._running:
            yield self.wait()

    def _free_gpus(self) -> list[str]:
        free = list(self._gpus)  # One that is listed twice takes two commands.
        for running in self._running:
            for gpu in running.gpus:
                free.remove(gpu)
        return free

    def _gpus_needed(self, job: Job) -> int:
        if job.gpus is not None:
            return min(job.gpus, len(self._gpus))
        option = _RANKS_OPTION.search(" ".join(job.command))
        if option is None:
            return min(1, len(self._gpus))
        if not option[1].isdigit():  # Such as `gpu` or `auto`.
            return len(self._gpus)
        return min(int(option[1]), len(self._gpus))

    def _environment(self, job: Job, gpus: list[str]) -> dict[str, str]:
        variables = {**os.environ, **job.variables}
        if self._jobs > 1:
            # The number of threads decides the bits of a sum, so it must not depend on how many commands run. They
            # share the cores because a thread without work sleeps, where it would otherwise spin.
            variables.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            variables = TORCHRUN_ON_FREE_PORT | variables
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if job.order is not None:
            variables.update(order_variable(job.order))
        return variables


def visible_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is not None:
        names = named.replace(" ", "").split(",")
        return list(itertools.takewhile(lambda name: name not in ("", "-1"), names))  # CUDA reads no further.
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for card in re.split(r"^(?=GPU )", listing, flags=re.MULTILINE):
        names = re.findall(r"UUID: ([\w/-]+)", card)  # By UUID, since CUDA may count the cards in another order.
        gpus += names[1:] or names  # A partitioned card is followed by its parts.
    return gpus


def _leave(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _end_all_of(keeper: "subprocess.Popen[bytes]") -> None:
    assert keeper.stdin is not None
    keeper.stdin.close()
    keeper.wait()
    if os.name == "posix":  # A killed script leaves its workers.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(keeper.pid, signal.SIGKILL)
