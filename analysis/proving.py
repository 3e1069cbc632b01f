"""Proving a training command: launching it in a scratch root, and resuming it from what that has saved."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.trials import Outcome, Trial

_SHOWN_LINES = 20


class Launched(NamedTuple):
    trial: Trial
    outcome: Outcome
    verdict: str
    evidence: str


class LaunchError(MilepostError):
    """The command ended before its steps were done. `lines` are the last that it printed."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__(message)
        self.lines = lines


def launches(command: Sequence[str], steps: int, scratch: Path) -> Iterator[Launched]:
    """The first launch, its twin, and a resume from each checkpoint of the first."""
    first = _launch(command, Trial(str(scratch), steps, number=1))
    yield first
    outcome = first.outcome
    saved = [one.step for one in RunFolder(first.trial.root / outcome.run).checkpoints()]
    within = [step for step in saved if outcome.first < step < outcome.last]
    yield _launch(command, Trial(str(scratch), steps, number=2))
    # The later one first, since each resume takes the run back.
    for number, step in enumerate(within[::-1][:2] or [outcome.first], 3):
        yield _launch(command, Trial(str(scratch), steps, number, resume=step))


def _launch(command: Sequence[str], trial: Trial) -> Launched:
    log = trial.scratch / f"output-{trial.number}.log"
    with open(log, "wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env=trial.environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
    try:
        code = process.wait()
    finally:
        _end_all_of(process)
    outcome = trial.outcome()
    if outcome is None:
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_SHOWN_LINES:]
        if code == 0:
            cause = "Does it reach its loop? Without one of Milepost's, only one process with a `state` can be checked"
            raise LaunchError(f"the command has ended without a step of a run. {cause}", lines)
        when = "" if trial.resume is None else f" when it was resumed from step {trial.resume}"
        raise LaunchError(f"the command has failed with exit code {code}{when}", lines)
    attempt = RunFolder(trial.root / outcome.run).attempts()[-1]
    return Launched(trial, outcome, attempt.verdict, attempt.evidence)


def _end_all_of(process: subprocess.Popen[bytes]) -> None:
    """A killed script leaves its workers. One that Ctrl-C has not reached may be a launcher with ranks to end."""
    if process.poll() is None:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
