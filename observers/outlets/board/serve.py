"""The board's life: start the servers, follow the root, restart what breaks, and stop it all on a signal."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.lock import RunLock
from milepost.observers.outlets.board import servers
from milepost.observers.outlets.board.follower import Follower
from milepost.observers.outlets.board.programs import require_programs
from milepost.observers.outlets.mongo.address import Address, parse_address
from milepost.observers.outlets.mongo.connection import DatabaseError, connect

Say = Callable[[str], None]

_PAUSE_SECONDS = 2
_FAILED_CHECKS = 3  # One slow answer may be a large query; three in a row are not.


def serve(root: Path, address: Address | None, port: int | None, say: Say, warn: Say) -> None:
    """Show the runs under `root` until SIGINT, SIGTERM or SIGHUP. Without an address it starts its own mongod."""
    if sys.platform == "win32":
        raise UsageError("`milepost board` needs Linux, macOS or WSL. Here, use `milepost sync` and your own Omniboard")
    programs = require_programs(*(() if address else ("mongod",)), "node", "omniboard")
    entrance = servers.open_entrance(port)
    with entrance.listener, suppress(KeyboardInterrupt), ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        mongod = None
        if address is None:
            mongod, address = _start_mongod(programs["mongod"], root / ".board", stack)
        database = connect(address)
        stack.enter_context(database.client)
        say(f"Mirroring {root} into {address}")
        follower = Follower(root, database, address, warn)
        follower.sync()
        omniboard = servers.omniboard(programs["node"], programs["omniboard"], address, entrance)
        stack.callback(omniboard.stop, patience=0)
        omniboard.start()
        # The one secret that is meant to be printed, and `say` would hide it.
        print(f"Omniboard is at {entrance.url} (keep it to yourself; Ctrl-C ends it)", flush=True)
        _watch(follower, mongod, omniboard, entrance, warn)


def _start_mongod(program: Path, folder: Path, stack: ExitStack) -> tuple[servers.Server, Address]:
    _make_private(folder)
    (folder / "mongodb").mkdir(exist_ok=True)
    lock = RunLock(folder / "lock")
    if not lock.acquire(patience=0):
        raise UsageError(f"another `milepost board` is already showing {folder.parent}. Use it, or end it")
    stack.callback(lock.release)
    # Not under the root or TMPDIR: a socket's path has about 100 bytes, and network file systems may refuse one.
    private = stack.enter_context(TemporaryDirectory(prefix="milepost-board-", dir="/tmp"))
    socket_path = Path(private, "mongodb.sock")
    server = servers.mongod(program, folder / "mongodb", socket_path)
    stack.callback(server.stop)
    server.start()
    return server, parse_address(f"mongodb://{quote(str(socket_path), safe='')}/milepost")


def _make_private(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)  # One that exists may be open to others.
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be made a folder for you alone: {error.strerror}. "
            "If it is another user's, give the board a database of yours: milepost board URL"
        ) from None


def _watch(
    follower: Follower, mongod: servers.Server | None, omniboard: servers.Server, entrance: servers.Entrance, warn: Say
) -> None:
    failures, outage = 0, False
    while True:
        time.sleep(_PAUSE_SECONDS)
        if mongod and not mongod.is_running:
            warn("mongod ended, and is being restarted")
            mongod.start()
        try:
            follower.sync()
        except DatabaseError as error:
            if not outage:
                warn(f"{error}. The board keeps trying")
            outage = True
            continue  # Restarting Omniboard cannot help until the database is back.
        outage = False
        if omniboard.is_running:
            failures = 0 if servers.omniboard_answers(entrance) else failures + 1
        if failures >= _FAILED_CHECKS or not omniboard.is_running:
            warn(f"Omniboard {'does not answer' if omniboard.is_running else 'ended'}, and is being restarted")
            omniboard.stop(patience=0)
            failures = 0
            try:
                omniboard.start()
            except MilepostError as error:
                warn(str(error))
