"""Saying that a process is at work on something, and telling when it has died, without the file system's locks.

A lease is an empty file. Its name says what it is for and whose it is, and its holder keeps renewing its time.
No name is used twice, so whoever removes a dead lease cannot hit a live one that has taken its place.

Libraries fall short here. filelock's lease cannot be looked at without being taken, and its holder learns of a
takeover only some heartbeats later. flufl.lock draws from `random`, and has no heartbeat.
"""

import errno
import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from xxhash import xxh32_hexdigest

from milepost.core.notices import logger

RENEW_SECONDS = 1.0
# A holder that has not renewed for so long is taken for dead, unless its process can be seen.
EXPIRY_SECONDS = 30.0
# Clocks differ between machines, so even a lease that looks expired is watched for this long before a takeover.
WATCH_SECONDS = 5.0
# Where `flock` says that nobody holds the lock, a lease counts only if it is renewed as often as this.
BUSY_SECONDS = 3.0

_NAME = re.compile(r"\.(.+)\.([0-9a-f]{16})-([0-9]{1,9})-([0-9]+)-(flock|bare)-[0-9a-f]{12}\.lease")
_GONE = (errno.ENOENT, errno.ESTALE)

_own_names: set[str] = set()


class OwnLease:
    """This process's lease on `subject`, a name in `folder`. `has_flock` says that it also holds a `flock` on that."""

    def __init__(self, folder: Path, subject: str, *, has_flock: bool = False) -> None:
        self._pid = os.getpid()
        holder = f"{_viewpoint(folder)}-{self._pid}-{_start_of(psutil.Process())}"
        kind = "flock" if has_flock else "bare"
        self.path = folder / f".{subject}.{holder}-{kind}-{secrets.token_hex(6)}.lease"
        self._released = threading.Event()
        _own_names.add(self.path.name)  # First, or another thread might take the new file for a dead one's.
        self.path.touch(exist_ok=False)
        threading.Thread(target=self._keep_renewing, name="milepost-lease", daemon=True).start()

    def renew(self) -> bool:
        """False if another process has revoked it. Unlike a look, a change is never answered from NFS's cache."""
        try:
            os.utime(self.path)
        except OSError as error:
            return error.errno not in _GONE
        return True

    def release(self) -> None:
        if os.getpid() != self._pid:  # A forked child must leave it to its parent.
            return
        self._released.set()
        _own_names.discard(self.path.name)
        with suppress(OSError):
            self.path.unlink()

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            self.renew()


@dataclass(frozen=True)
class Lease:
    """Any process's lease, as others see it."""

    path: Path
    viewpoint: str
    pid: int
    start: int
    has_flock: bool

    def looks_live(self, *, flock_is_free: bool = False) -> bool:
        """Answers at once, and needs no write access. Of a holder on another machine, it trusts the clocks."""
        if flock_is_free and self.has_flock:
            return self._is_busy_elsewhere()
        is_running = self._is_running()
        if is_running is not None:
            return is_running
        renewed = self._renewed()
        return renewed is not None and time.time() - renewed < EXPIRY_SECONDS

    def proves_live(self, *, flock_is_free: bool = False) -> bool:
        """Watches a holder on another machine until it renews, releases, or has been silent for long enough."""
        if flock_is_free and self.has_flock:
            return self._is_busy_elsewhere() and self._is_renewed_within(BUSY_SECONDS, self._renewed())
        is_running = self._is_running()
        if is_running is not None:
            return is_running
        renewed = self._renewed()
        if renewed is None:
            return False
        patience = min(max(renewed + EXPIRY_SECONDS - time.time(), WATCH_SECONDS), EXPIRY_SECONDS)
        if time.time() - renewed > 2 * RENEW_SECONDS:
            logger.info(f"waiting {patience:.0f} s to be sure that no other machine still holds {self.path.parent}")
        return self._is_renewed_within(patience, renewed)

    def _is_busy_elsewhere(self) -> bool:
        """Some file systems grant each machine a `flock` of its own, and no option of the mount tells."""
        if self.viewpoint.startswith(_machine()):
            return False
        renewed = self._renewed()
        return renewed is not None and abs(time.time() - renewed) < BUSY_SECONDS

    def _is_renewed_within(self, seconds: float, renewed: float | None) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            latest = self._renewed()
            if latest != renewed:
                return latest is not None
        return False

    def revoke(self) -> None:
        """If its holder was only stalled, its next `renew` tells it."""
        self.path.unlink(missing_ok=True)

    def _is_running(self) -> bool | None:
        """None if this machine cannot tell."""
        with suppress(psutil.Error, FileNotFoundError):
            if self.viewpoint != _viewpoint(self.path.parent):
                return None
            if self.pid == os.getpid():  # It may be from before an `exec`.
                return self.path.name in _own_names
            if not psutil.pid_exists(self.pid):
                return False
            process = psutil.Process(self.pid)
            # If these differ, the number has gone to another process, or else the clock was set.
            if _start_of(process) == self.start:
                return process.status() != psutil.STATUS_ZOMBIE
        return None

    def _renewed(self) -> float | None:
        try:
            with open(self.path, "rb") as file:  # Opening makes NFS ask the server, where `stat` may be a minute old.
                return os.fstat(file.fileno()).st_mtime
        except PermissionError:
            return self.path.stat().st_mtime
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise


def leases_on(folder: Path, subject: str) -> list[Lease]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return [
        Lease(folder / match[0], match[2], int(match[3]), int(match[4]), match[5] == "flock")
        for match in map(_NAME.fullmatch, names)
        if match is not None and match[1] == subject
    ]


def is_lease(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _viewpoint(folder: Path) -> str:
    """Equal for processes that mean the same by a process's number, and that use this very folder and not a copy."""
    return _machine() + xxh32_hexdigest(str(folder.stat().st_ino).encode())


def _machine() -> str:
    facts = [socket.gethostname()]
    with suppress(OSError):  # Containers may share a host's name, and machines a container's.
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return xxh32_hexdigest(ascii(facts).encode())


def _start_of(process: psutil.Process) -> int:
    return round(process.create_time() * 100)
