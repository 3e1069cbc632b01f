"""Real processes that start quickly: each is forked from a server that has already imported torch and Sacred."""

import faulthandler
import inspect
import multiprocessing
import os
import runpy
import signal
import sys
import time
import uuid
from contextlib import chdir, suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import psutil

PROJECT = Path(__file__).parents[2]
_SHOW_STACKS = signal.SIGURG  # Any other process ignores it.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


@cache
def _start_server():
    with chdir(PROJECT):  # Before Python 3.12.8 the server does not inherit `sys.path`.
        forkserver.ensure_running()


def _become(script, arguments, environment, cwd, log):
    os.setpgid(0, 0)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.register(_SHOW_STACKS, 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [script, *arguments]
    sys.orig_argv = [sys.executable, *sys.argv]
    sys.path[:0] = [os.path.dirname(script), str(PROJECT)]
    inspect.modulesbyfile[script] = "__main__"  # Spares Sacred a search through every module.
    runpy.run_path(script, run_name="__main__")


class Process:
    """`python SCRIPT ARGUMENTS…` in `cwd`, as the leader of a process group. Its root is `cwd/runs`.

    One that is to use CUDA must be `fresh`, and not forked from the server.
    """

    def __init__(self, script, *arguments, cwd, env=None, fresh=False):
        self.log = Path(cwd) / f"output-{uuid.uuid4().hex[:8]}.txt"
        self.log.touch()
        environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        words = [str(argument) for argument in arguments]
        context = multiprocessing.get_context("spawn") if fresh else _CONTEXT
        self._process = context.Process(target=_become, args=(str(PROJECT / script), words, environment, cwd, self.log))
        if not fresh:
            _start_server()
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self.log.read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self, timeout=180):
        self._process.join(timeout)
        if self.code is None:
            self._show_stacks()
            self.kill()
            raise TimeoutError(f"the process did not end:\n{self.output}")
        return self

    def _show_stacks(self):
        """Its own and its workers', one after another, in its output."""
        with suppress(psutil.Error):
            leader = psutil.Process(self.pid)
            for process in (leader, *leader.children(recursive=True)):
                process.send_signal(_SHOW_STACKS)
                time.sleep(0.2)

    def expect(self, code=0):
        assert self.wait().code == code, f"exit code {self.code}:\n{self.output}"
        return self

    def wait_for(self, text):
        wait_until(lambda: self.code is not None or text in self.output)
        assert text in self.output, self.output
        return self

    def send(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.code is None:
            self._process.kill()
        self._process.join()

    def kill_group(self, number=signal.SIGKILL):
        os.killpg(self.pid, number)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true")
        time.sleep(0.02)
    return value
