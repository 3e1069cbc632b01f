"""What `tag`, `note`, `mv` and `rm` need of a mirror, whether it is MongoDB or a bucket."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import LabelLog
from milepost.core.store.records import AttemptRecord


class Copy(Protocol):
    """What a mirror has of one run. That may be no more than what an interrupted removal has left.

    Each change can be cut short anywhere, and is finished by finding the copy again and repeating it.
    """

    name: str
    uid: str  # The manifest's.
    place: str  # In words, for a list of what goes.
    is_whole: bool
    follows: Path | None  # If it was found by its name alone: a folder on this machine that it is known to mirror.

    def running_attempt(self) -> AttemptRecord | None:
        """The newest attempt, if the mirror has heard from it lately."""

    def change_labels(self, change: Callable[[LabelLog], LabelLog]) -> LabelLog:
        """Returns them as they are now stored."""

    def rename(self, new: str) -> None: ...
    def remove(self) -> None: ...


class Keeper(Protocol):
    """A mirror that holds copies of many runs. As text, it is its address without credentials."""

    def names(self) -> list[str]: ...

    def named(self, name: str, root: Path | None = None, uid: str | None = None) -> list[Copy]:
        """For a run that has no folder here. With `root`, only the run with this `uid`, or else one from there."""

    def copies_of(self, folder: RunFolder) -> list[Copy]:
        """Never another run's of the same name, nor that of the folder which this one was copied from."""

    def check_free(self, new: str, old: str, uid: str, folder: RunFolder | None) -> None:
        """Raise if the run cannot have the name `new` here."""

    def close(self) -> None: ...
