"""Launching trials as Slurm jobs, through submitit."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import msgspec

from milepost.analysis.driving.driver import TORCHRUN_ON_FREE_PORT, Driver
from milepost.analysis.sweeping.pools import Exit, LocalPool, Work
from milepost.core.errors import MilepostError, UsageError, require_extra
from milepost.core.store.files import write_file
from milepost.core.store.orders import SweepOrder
from milepost.core.store.plain_data.redaction import remember_secrets

# submitit stores a job's arguments, and a command may have secrets. Slurm hands the environment on by itself.
_COMMAND_VARIABLE = "_MILEPOST_COMMAND"
_POLL_SECONDS = 0.2
_QUEUE_SECONDS = 10  # Between two questions to Slurm's controller, which every user of the cluster shares.
_OWN_OPTIONS = ("array", "export", "output", "error", "signal", "job-name", "ntasks", "ntasks-per-node", "nodes")


class SlurmPool:
    """Jobs outlive a driver that is killed, and the next one adopts them. One that is interrupted cancels them."""

    def __init__(self, folder: Path, jobs: int | None, options: Sequence[str]) -> None:
        require_extra("submitit", extra="sweep", purpose="--slurm")
        for program in ("sbatch", "srun", "squeue", "scancel"):
            if shutil.which(program) is None:
                raise UsageError(f"--slurm needs {program}, which is not on the PATH. Run it where you submit jobs")
        self._folder = folder
        self._jobs = jobs or math.inf
        self._options = dict(map(_parse_option, options))
        self._running: dict[str, str] = {}  # Each trial's job.
        self._gone: set[str] = set()  # The jobs that have left the queue.
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(Driver())  # It runs nothing, but has SIGTERM leave the block.
        return self

    def __exit__(self, *details: object) -> None:
        with self._exits:
            if self._running:
                subprocess.run(["scancel", "--me", *self._running.values()], capture_output=True, check=False)

    def has_room(self, work: Work) -> bool:
        return len(self._running) < self._jobs

    def start(self, work: Work) -> str:
        import submitit

        executor = submitit.SlurmExecutor(self._folder)
        executor.update_parameters(
            job_name=work.order.trial,
            time=None,  # submitit's own limit is five minutes.
            stderr_to_stdout=True,
            additional_parameters={**self._options, "export": "ALL", "no-requeue": True},
        )
        os.environ[_COMMAND_VARIABLE] = json.dumps(work.command)
        try:
            job = executor.submit(_launch, msgspec.json.encode(work.order), dict(work.variables), str(self._folder))
        except submitit.core.utils.FailedJobError as error:
            raise MilepostError(f"Slurm has refused the job of {work.order.trial!r}: {str(error).strip()}") from None
        finally:
            del os.environ[_COMMAND_VARIABLE]
        self._running[work.order.trial] = job.job_id
        return job.job_id

    def adopt(self, trial: str, job: str) -> bool:
        self._running[trial] = job
        return True

    def wait(self) -> Exit:
        """submitit asks `sacct`, which needs accounting. Without that, it would wait for a killed job for ever."""
        asked = time.monotonic()
        while True:
            for trial, job in self._running.items():
                path = _exit_path(self._folder, job)
                if path.exists() or job in self._gone:
                    del self._running[trial]
                    if path.exists():
                        return msgspec.json.decode(path.read_bytes(), type=Exit)
                    return Exit(trial, None, [f"See {self._folder / f'{job}_0_log.out'}"])
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - asked > _QUEUE_SECONDS:
                self._look_at_queue()
                asked = time.monotonic()

    def _look_at_queue(self) -> None:
        listed = subprocess.run(
            ["squeue", "--me", "--all", "--noheader", "--format=%i"], capture_output=True, text=True, check=False
        )
        if listed.returncode == 0:  # A controller that does not answer says nothing about the jobs.
            self._gone = set(self._running.values()) - set(listed.stdout.split())


def _parse_option(text: str) -> tuple[str, str | bool]:
    match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=(.+))?", text)
    if match is None or not text.isprintable():
        raise UsageError(f"--sbatch takes one of sbatch's long options, such as partition=gpu, not {text!r:.80}")
    name = match[1].replace("_", "-")
    if name in _OWN_OPTIONS:
        raise UsageError(f"--sbatch cannot set {name}: each job is one task on one node, and reports to the sweep")
    return name, match[2] or True


def _exit_path(folder: Path, job: str) -> Path:
    return folder / f"{job}_exit.json"


def _launch(order: bytes, variables: dict[str, str], folder: str) -> None:
    """The job. Before its time limit it has the trial save and stop, and the sweep submits that again."""
    command = json.loads(os.environ.pop(_COMMAND_VARIABLE))
    remember_secrets(command)
    variables = {**TORCHRUN_ON_FREE_PORT, **os.environ, **variables}  # Jobs may share a node.
    work = Work(command, msgspec.json.decode(order, type=SweepOrder), variables)
    how = Exit(work.order.trial, None, [])
    try:
        with LocalPool(1) as pool:
            # Slurm's warning goes to every process of the job, and would kill most. They inherit that it is ignored.
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            pool.start(work)
            signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGTERM))
            how = pool.wait()
    finally:
        write_file(_exit_path(Path(folder), os.environ["SLURM_JOB_ID"]), msgspec.json.encode(how))
