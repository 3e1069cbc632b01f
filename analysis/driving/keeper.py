"""Run as `keeper.py PROGRAM ARGUMENTS…`: runs the program, and kills all that it has started once the input closes.

The driver holds the other end of the input, so that happens however the driver dies.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def _kill_all_when_input_closes(killing: threading.Lock) -> None:
    os.read(0, 1)
    with killing:
        for process in psutil.Process().children(recursive=True):  # torchrun gives each rank a session of its own.
            with suppress(psutil.Error):
                process.kill()
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)


def _keep(command: list[str]) -> int:
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}")
        return 127
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    if asked_to_stop.is_set():
        process.terminate()
    killing = threading.Lock()
    threading.Thread(target=_kill_all_when_input_closes, args=[killing], daemon=True).start()
    code = process.wait()
    with killing:  # The program is the first to be killed, and the others must still follow.
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
