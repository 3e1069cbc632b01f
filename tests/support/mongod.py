"""A real mongod for tests, on a free loopback port."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / ".tools" / "mongodb" / "bin"
TETHER = Path(__file__).parents[2] / "observers" / "outlets" / "board" / "tether.py"


def find_mongod():
    return shutil.which("mongod") or shutil.which("mongod", path=INSTALLED)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Mongod:
    """Keeps its port and data between `stop` and `start`, so that a test can stage an outage."""

    def __init__(self, folder, *options):
        self.folder, self.options, self.port = Path(folder), options, free_port()
        self.process = None

    def url(self, database):
        return f"mongodb://127.0.0.1:{self.port}/{database}"

    def start(self):
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        log = self.folder / "mongod.log"
        command = [find_mongod(), "--dbpath", self.folder / "data", "--bind_ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--nounixsocket", "--wiredTigerCacheSizeGB", "0.25", *self.options]
        command += ["--setParameter", "diagnosticDataCollectionEnabled=false"]
        # mongod often yields the processor, and Linux hands it to the busy tests if they share its session.
        command = [sys.executable, "-I", "-S", TETHER, str(os.getpid()), *command]
        with open(log, "wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
        deadline = time.monotonic() + 60
        while b"Waiting for connections" not in log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"mongod did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)
        return self

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()
