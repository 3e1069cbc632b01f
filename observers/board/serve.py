"""The board's life: start the servers, follow the root, restart what breaks, and stop it all on a signal."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.lock import RunLock
from milepost.observers.board import servers
from milepost.observers.board.follower import Follower
from milepost.observers.board.programs import require_programs
from milepost.observers.mongo.address import Address, parse_address
from milepost.observers.mongo.connection import DatabaseError, connect

Say = Callable[[str], None]

_PAUSE_SECONDS = 2
_FAILED_CHECKS = 3  # One slow answer may be a large query; three in a row are not.


def serve(root: Path, address: Address | None, port: int | None, say: Say, warn: Say) -> None:
    """Show the runs under `root` until SIGINT, SIGTERM or SIGHUP. Without an address it starts its own mongod."""
    if sys.platform == "win32":
        raise UsageError("`milepost board` needs Linux, macOS or WSL. Here, use `milepost sync` and your own Omniboard")
    programs = require_programs(*(() if address else ("mongod",)), "node", "omniboard")
    port = servers.choose_port(port)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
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
        omniboard = servers.omniboard(programs["node"], programs["omniboard"], address, port)
        stack.callback(omniboard.stop, patience=0)
        omniboard.start()
        say(f"Omniboard is at http://{servers.HOST}:{port}/sacred (Ctrl-C ends it)")
        _watch(follower, mongod, omniboard, port, warn)


def _start_mongod(program: Path, folder: Path, stack: ExitStack) -> tuple[servers.Server, Address]:
    (folder / "mongodb").mkdir(parents=True, exist_ok=True)
    lock = RunLock(folder / "lock")
    if not lock.acquire(patience=0):
        raise UsageError(f"another `milepost board` is already showing {folder.parent}. Use it, or end it")
    stack.callback(lock.release)
    port = servers.choose_port(0)
    server = servers.mongod(program, folder / "mongodb", port)
    stack.callback(server.stop)
    server.start()
    return server, parse_address(f"mongodb://{servers.HOST}:{port}/milepost")


def _watch(follower: Follower, mongod: servers.Server | None, omniboard: servers.Server, port: int, warn: Say) -> None:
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
        failures = 0 if servers.omniboard_answers(port) else failures + 1
        if failures >= _FAILED_CHECKS or not omniboard.is_running:
            warn(f"Omniboard {'does not answer' if omniboard.is_running else 'ended'}, and is being restarted")
            omniboard.stop(patience=0)
            failures = 0
            try:
                omniboard.start()
            except MilepostError as error:
                warn(str(error))
