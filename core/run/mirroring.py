"""What the core needs of mirrors. It cannot import them, so whoever opens a run hands them in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from milepost.core.run.launch import Launch
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Alert


class Outlet(Protocol):
    """Follows a run folder from a thread of its own, once. It never sees the trainer's memory."""

    def start(self, folder: RunFolder) -> None: ...
    def close(self) -> None: ...


class Notifier(Protocol):
    """Sends alerts to people. It is handed them, since the one that matters most may be about the run folder."""

    def open(self) -> None:
        """Refuse an address that cannot work. Only the first rank calls this."""

    def send(self, run: str, alert: Alert) -> None:
        """It never raises, and while it is open it never waits."""

    def close(self) -> None: ...


class NoNotifier:
    def open(self) -> None: ...
    def send(self, run: str, alert: Alert) -> None: ...
    def close(self) -> None: ...


class Mirrors(Protocol):
    def fetch(self, launch: Launch, name: str) -> None:
        """Bring the run, or else what it starts from, to this machine. Every rank calls this."""

    def fetch_step(self, root: Path, name: str, step: int) -> None:
        """Bring the newest checkpoint up to `step` of a run that this launch holds. Every rank calls this."""

    def outlets(self) -> Sequence[Outlet]:
        """A new outlet for each mirror. They are closed in the opposite order."""

    def notifier(self) -> Notifier: ...


class NoMirrors:
    def fetch(self, launch: Launch, name: str) -> None:
        return None

    def fetch_step(self, root: Path, name: str, step: int) -> None:
        return None

    def outlets(self) -> Sequence[Outlet]:
        return ()

    def notifier(self) -> Notifier:
        return NoNotifier()


def catch_up(mirrors: Mirrors, folder: RunFolder) -> None:
    """Send what a run has gained without an attempt."""
    for outlet in mirrors.outlets():
        outlet.start(folder)
        outlet.close()
