"""The board's life: start the servers, follow the root, restart what breaks, and stop it all on a signal."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn
from urllib.parse import quote

from milepost.core.errors import MilepostError, UsageError
from milepost.core.notices import logger
from milepost.core.store.lock import RunLock
from milepost.core.store.upkeep.known_mirrors import BOARD_FOLDER
from milepost.observers.outlets.board import servers
from milepost.observers.outlets.board.columns import Ranking
from milepost.observers.outlets.board.follower import Follower
from milepost.observers.outlets.board.programs import require_programs
from milepost.observers.outlets.mongo.address import Address, parse_address
from milepost.observers.outlets.mongo.connection import DatabaseError, connect

_PAUSE_SECONDS = 2
_FAILED_CHECKS = 3  # One slow answer may be a large query; three in a row are not.


class Board:
    """The running servers of a board, and the follower that feeds them."""

    def __init__(
        self, follower: Follower, mongod: servers.Server | None, omniboard: servers.Server, entrance: servers.Entrance
    ) -> None:
        self.url = entrance.url  # It holds the token, so it must never go to a logger.
        self._follower = follower
        self._mongod = mongod
        self._omniboard = omniboard
        self._entrance = entrance
        self._in_outage = False
        self._failed_checks = 0

    def follow(self) -> NoReturn:
        """Mirror the runs and restart what breaks, until an exception ends it."""
        while True:
            time.sleep(_PAUSE_SECONDS)
            if self._mongod is not None and not self._mongod.is_running:
                logger.warning("mongod ended, and is being restarted")
                self._mongod.start()
            self._sync()
            if not self._in_outage:  # Restarting Omniboard cannot help until the database is back.
                self._check_omniboard()

    def _sync(self) -> None:
        try:
            self._follower.sync()
        except DatabaseError as error:
            if not self._in_outage:
                logger.warning(f"{error}. The board keeps trying")
            self._in_outage = True
        else:
            self._in_outage = False

    def _check_omniboard(self) -> None:
        if not self._omniboard.is_running:
            self._restart_omniboard("ended")
        elif servers.omniboard_answers(self._entrance):
            self._failed_checks = 0
        else:
            self._failed_checks += 1
            if self._failed_checks >= _FAILED_CHECKS:
                self._restart_omniboard("does not answer")

    def _restart_omniboard(self, reason: str) -> None:
        logger.warning(f"Omniboard {reason}, and is being restarted")
        self._omniboard.stop(patience=0)
        self._failed_checks = 0
        try:
            self._omniboard.start()
        except MilepostError as error:
            logger.warning(str(error))


@contextmanager
def serving(root: Path, address: Address | None, port: int | None, ranking: Ranking) -> Iterator[Board]:
    """A board of the runs under `root`. Without an address it starts its own mongod.

    Until the servers are stopped, SIGTERM and SIGHUP raise KeyboardInterrupt as SIGINT does.
    """
    if sys.platform == "win32":
        raise UsageError("`milepost board` needs Linux, macOS or WSL. Here, use `milepost sync` and your own Omniboard")
    needed = ["node", "omniboard"]
    if address is None:
        needed.insert(0, "mongod")
    programs = require_programs(*needed)
    entrance = servers.open_entrance(port)
    with entrance.listener, ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                earlier = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, earlier)
        mongod = None
        if address is None:
            mongod, address = _start_mongod(programs["mongod"], root / BOARD_FOLDER, stack)
        database = connect(address)
        stack.enter_context(database.client)
        logger.info(f"mirroring {root} into {address}")
        follower = Follower(root, database, address, ranking, is_own=mongod is not None)
        follower.sync()
        omniboard = servers.omniboard(programs["node"], programs["omniboard"], address, entrance)
        stack.callback(omniboard.stop, patience=0)
        omniboard.start()
        yield Board(follower, mongod, omniboard, entrance)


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
