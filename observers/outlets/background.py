"""What the mirrors share: a thread that follows the run folder, and how they speak of their trouble."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import refusal


class BackgroundMirror(ABC):
    """Keeps a run's copy at `place` current. Nothing that goes wrong here reaches training."""

    def __init__(self, place: object, thread_name: str) -> None:
        self._place = place
        self._thread_name = thread_name
        self._started: tuple[threading.Thread, Path] | None = None
        self._closing = threading.Event()
        self._abandoned = threading.Event()
        self._complete = False
        self._problem: type[Exception] | None = None
        self._damage: set[str] = set()

    def start(self, folder: RunFolder) -> None:
        thread = threading.Thread(target=self._follow, args=(folder.path,), name=self._thread_name, daemon=True)
        self._started = thread, folder.path
        thread.start()

    def close(self) -> None:
        """Call once the attempt's final record is written."""
        if self._started is None:
            return
        thread, path = self._started
        self._started = None
        self._closing.set()
        try:
            self._wait_for(thread, path)
        finally:
            self._abandoned.set()
            logger.info(self._last_words(path))

    @abstractmethod
    def _follow(self, path: Path) -> None:
        """The thread's work. It is `_complete` after a pass that began once it was `_closing`."""

    @abstractmethod
    def _wait_for(self, thread: threading.Thread, path: Path) -> None:
        """Give the last pass its time."""

    @abstractmethod
    def _last_words(self, path: Path) -> str: ...

    def _describe(self, error: Exception) -> str:
        """An error that is not one of ours, without credentials."""
        return repr(error)

    def _report(self, error: Exception | None, outlook: str = "keeps trying") -> None:
        """Speak only when things change, so that an outage is one line and its end another."""
        problem = None if error is None else type(error)
        if problem != self._problem and not self._abandoned.is_set():
            if error is None:
                logger.info(f"the mirror has caught up with {self._place}")
            else:
                if isinstance(error, MilepostError):
                    cause = str(error)
                else:
                    cause = self._describe(error)
                logger.warning(f"{cause.rstrip('.')}. Training is not affected, and the mirror {outlook}.")
        self._problem = problem

    def _name_damage(self, damage: Sequence[str], path: Path) -> None:
        new = [message for message in damage if message not in self._damage]
        if new:
            self._damage.update(new)
            logger.warning(refusal(new, path.name))

    @property
    def _but_for_damage(self) -> str:
        return ", but for what is damaged" if self._damage else ""
