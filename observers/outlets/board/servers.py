"""mongod and Omniboard as child processes that only their owner can reach."""

import http.client
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from milepost.core.errors import MilepostError, UsageError
from milepost.core.notices import logger
from milepost.observers.outlets.mongo.address import Address

HOST = "127.0.0.1"
DEFAULT_PORT = 9000
_HERE = Path(__file__).parent
_START_SECONDS = 60


@dataclass(frozen=True)
class Entrance:
    """The way into Omniboard, which outlasts its restarts.

    The board holds the socket throughout, or another user could take the port between two and be sent the token.
    """

    listener: socket.socket
    token: str = field(default_factory=lambda: secrets.token_hex(24), repr=False)

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/sacred?token={self.token}"


class Server:
    """A program that has started once it prints `ready`. Start it from the main thread, whose end is its end."""

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        ready: str,
        environment: Mapping[str, str] | None = None,
        scrub: Callable[[str], str] = str,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._command = command
        self._ready = ready
        self._environment = environment
        self._scrub = scrub
        self._descriptors = descriptors
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        command = [sys.executable, "-I", "-S", _HERE / "tether.py", os.getpid(), *self._command]
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment,
            pass_fds=self._descriptors,
            start_new_session=True,  # Ctrl-C reaches only us, and we stop the servers in order.
        )
        self._process = process
        ready = threading.Event()
        tail: deque[str] = deque(maxlen=200)
        reader = threading.Thread(target=self._read, args=(process, ready, tail), daemon=True)
        reader.start()
        deadline = time.monotonic() + _START_SECONDS
        while not ready.wait(0.05):
            if not self.is_running or time.monotonic() > deadline:
                self.stop(patience=0)
                reader.join(2)
                lines = list(tail)
                causes = [line for line in lines if any(mark in line for mark in ("Error:", '"s":"E"', '"s":"F"'))]
                said = self._scrub(" ".join(causes[:2] or lines[-3:]))[:800]
                raise MilepostError(f"{self.name} did not start (exit code {process.returncode}): {said}")

    def stop(self, patience: float = 15) -> None:
        if self._process is None:
            return
        try:
            self._process.terminate()
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()

    def _read(self, process: "subprocess.Popen[bytes]", ready: threading.Event, tail: deque[str]) -> None:
        # The output stays out of files, since a driver may print the URL with its password.
        assert process.stdout is not None
        with process.stdout as output:
            for line in output:
                text = line.decode(errors="replace").strip()
                tail.append(text)
                if self._ready in text:
                    ready.set()


def mongod(program: Path, data: Path, socket_path: Path) -> Server:
    """It opens no port, so the permissions of the socket's folder decide who gets in, from the first moment on."""
    # `--nounixsocket` is about a second socket, which it would put straight into /tmp.
    command: list[object] = [program, "--dbpath", data, "--bind_ip", socket_path, "--nounixsocket"]
    # By default it takes half of the memory, which training needs, and writes diagnostics every second.
    command += ["--wiredTigerCacheSizeGB", 0.5, "--setParameter", "diagnosticDataCollectionEnabled=false"]
    return Server("mongod", command, "Waiting for connections")


def omniboard(node: Path, script: Path, address: Address, entrance: Entrance) -> Server:
    descriptor = entrance.listener.fileno()
    # Every user of the machine can read a command line, so secrets travel in the environment.
    environment = {
        **os.environ,
        "MONGO_URI": url_with_database(address),
        "OMNIBOARD_TOKEN": entrance.token,
        "OMNIBOARD_SOCKET": str(descriptor),
    }
    environment.pop("OMNIBOARD_CONFIG", None)  # It would take the place of MONGO_URI.
    preloads = ["--require", str(_HERE / "guard.cjs"), "--require", str(_HERE / "screens.cjs")]
    command = [node, "--no-deprecation", *preloads, script.resolve()]
    return Server("Omniboard", command, "established successfully", environment, address.scrub, [descriptor])


def omniboard_answers(entrance: Entrance) -> bool:
    """Whether it can read the database: it keeps serving its page after it has given up reconnecting."""
    try:
        with closing(http.client.HTTPConnection(HOST, entrance.port, timeout=3)) as connection:
            connection.request("GET", f"/sacred/api/v1/Omniboard.Settings?token={entrance.token}")
            response = connection.getresponse()
            response.read()
            return response.status == 200
    except (OSError, http.client.HTTPException):
        return False


def url_with_database(address: Address) -> str:
    """The URL with its database spelled out, because Omniboard's driver has another default than ours."""
    start, _, options = address.url.partition("?")
    scheme, _, rest = start.partition("://")
    server, _, database = rest.partition("/")
    if database:
        return address.url
    if "@" in server and not any(word in options.lower() for word in ("authsource=", "x509")):
        options = f"{options}&authSource=admin".lstrip("&")  # Naming a database would change where the user is sought.
    return f"{scheme}://{server}/{address.database}?{options}".rstrip("?")


def open_entrance(wanted: int | None) -> Entrance:
    """On the wanted port or not at all; 0 is any free one. Without a wish, on 9000 or a free one with a notice."""
    port = DEFAULT_PORT if wanted is None else wanted
    try:
        return Entrance(socket.create_server((HOST, port)))
    except OSError as error:
        if wanted is not None:
            raise UsageError(f"port {wanted} cannot be used: {error.strerror}. Choose another with --port") from None
    entrance = Entrance(socket.create_server((HOST, 0)))
    logger.info(f"port {DEFAULT_PORT} is in use, so the board takes {entrance.port}")
    return entrance
