"""Run as `keeper.py PROGRAM ARGUMENTS…`: runs the program, and kills all that it has started once the input closes.

The driver holds the other end of the input, so that happens however the driver dies.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil


def _kill_all_when_input_closes(killing: threading.Lock, scripts: list[psutil.Process]) -> None:
    os.read(0, 1)
    with killing:
        for parent in (psutil.Process(), *scripts):  # Those may have lost their shell.
            with suppress(psutil.Error):
                for process in parent.children(recursive=True):  # torchrun gives each rank a session of its own.
                    with suppress(psutil.Error):
                        process.kill()
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)


def _scripts_under(process: psutil.Process) -> list[psutil.Process]:
    """The outermost Python processes, which may be this one."""
    try:
        if "python" in os.path.basename(process.exe()).lower():
            return [process]
        return [script for child in process.children() for script in _scripts_under(child)]
    except psutil.Error:
        return []


def _stop_orphans(scripts: list[psutil.Process]) -> None:
    """A shell dies of SIGTERM without passing it on. Its script must still save, and its `tee` must live as long."""
    for script in scripts:
        with suppress(psutil.Error):
            script.terminate()
    for script in scripts:
        with suppress(psutil.Error):
            while script.is_running() and script.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)


def _keep(command: list[str]) -> int:
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}")
        return 127
    scripts: list[psutil.Process] = []

    def stop(*signalled: object) -> None:
        scripts.extend(script for child in psutil.Process().children() for script in _scripts_under(child))
        process.terminate()

    signal.signal(signal.SIGTERM, stop)
    if asked_to_stop.is_set():
        stop()
    killing = threading.Lock()
    threading.Thread(target=_kill_all_when_input_closes, args=[killing, scripts], daemon=True).start()
    code = process.wait()
    _stop_orphans(scripts)
    with killing:  # The program is the first to be killed, and the others must still follow.
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
