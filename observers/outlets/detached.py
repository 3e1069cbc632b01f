"""Starting an outlet as a process that outlives the trainer, whatever stops that."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack

# SLURM sends these to every process of a job. An outlet has to outlive the trainer, which still logs its last step.
JOB_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def start_detached(
    module: str, *arguments: str, environment: Mapping[str, str], stdout: int | None = None, stderr: int | None = None
) -> "subprocess.Popen[bytes]":
    """Run `module`, with a pipe as its input. What may be secret goes into `environment`: anyone can list arguments."""
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            # The process inherits the mask, which protects it until it has got far enough to ignore them.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],  # With -P, no file of the project passes for a package.
            bufsize=0,  # A thread that waits in a buffered pipe would abort the exit.
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **environment},
            start_new_session=True,  # So that it also outlives a SIGKILL of the trainer's process group.
        )


def ignore_job_signals() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
