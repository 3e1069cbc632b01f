"""The files in which a run with `store_once` keeps tensors for all its checkpoints.

A file is named by the hash of its bytes, so whoever has those bytes may write it, at any time and without a lock.
It is durable before the first checkpoint that needs it. No file counts references: `unneeded` asks the checkpoints.
"""

import os
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import xxhash

from milepost.core.errors import MilepostError
from milepost.core.store.checkpoints.checkpoint_file import TENSOR_NAME, TENSORS, open_checkpoint
from milepost.core.store.files import copy_file, is_remains, names_in, sync_folder, write_file, writing

_CHUNK = 1 << 20


def tensor_name(data: memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def needed_by(checkpoint: Path) -> set[str]:
    """The names of the files that a checkpoint refers to, or one rank's file of it."""
    with open_checkpoint(checkpoint) as first:
        names = first.tensor_files
    if not checkpoint.is_dir():
        return names
    for rank in range(1, first.meta.get("world_size", 1)):
        with open_checkpoint(checkpoint) as first:  # Anew for each, since a process may open only so many files.
            names |= first.peer(rank).tensor_files
    return names


def _may_be_checkpoint(name: str) -> bool:
    """Also one under a temporary name."""
    return ".h5" in name and not is_remains(name)


class TensorFiles:
    """Those of the checkpoints that lie in the folder `checkpoints`."""

    def __init__(self, checkpoints: Path) -> None:
        self.path = checkpoints / TENSORS
        self._needs: dict[str, list[str]] = {}  # What the checkpoints that `unneeded` has asked need, by their names.
        self._users: Counter[str] = Counter()  # By how many of those each file is needed.

    def names(self) -> set[str]:
        return set(filter(TENSOR_NAME.fullmatch, names_in(self.path)))

    def is_intact(self, name: str) -> bool:
        """This reads all of it."""
        digest = xxhash.xxh3_128()
        try:
            with open(self.path / name, "rb", buffering=0) as file:
                for chunk in iter(lambda: file.read(_CHUNK), b""):
                    digest.update(chunk)
        except OSError:
            return False
        return digest.hexdigest() == name

    def write(self, name: str, data: memoryview) -> None:
        self.make_folder()
        write_file(self.path / name, data)

    def copy_for(self, checkpoint: Path) -> None:
        """Get all that another run's checkpoint needs, so that a copy of it can outlive that run."""
        theirs = TensorFiles(checkpoint.resolve().parent)
        for name in needed_by(checkpoint):
            self.make_folder()
            copy_file(theirs.path / name, self.path / name)

    def make_folder(self) -> None:
        if not self.path.is_dir():
            with writing(self.path):
                self.path.mkdir(exist_ok=True)
                sync_folder(self.path.parent)

    def unneeded(self, going: Collection[Path] = ()) -> list[Path]:
        """The files that no checkpoint needs, apart from those `going`. None, while one cannot tell what it needs.

        The caller holds the run, and no save is under way. A download may be, which brings its checkpoint first,
        under a hidden name. So the files are listed before the checkpoints, and hidden checkpoints count.

        No checkpoint is asked twice. So whoever calls this again must have it `forget` those that were removed, or
        saved again.
        """
        spare = self.names().difference(self._users)
        if not spare:
            return []
        checkpoints = self._checkpoints(going)
        unasked = sorted(filter(_may_be_checkpoint, checkpoints.difference(self._needs)))
        for name in unasked[-1:] + unasked[:-1]:  # The last and the first usually need them all.
            try:
                spare -= self._ask(name)
            except OSError:
                return []
            except MilepostError:  # What is half written or a stranger's needs nothing.
                if fnmatchcase(name, "*step-*.h5") or name.endswith(".old"):
                    return []
            if not spare:
                return []
        # Reading them takes time, in which one may come or get its name.
        if any(map(_may_be_checkpoint, self._checkpoints(going) ^ checkpoints)):
            return []
        return [self.path / name for name in sorted(spare)]

    def forget(self, checkpoint: Path) -> None:
        for name in self._needs.pop(checkpoint.name, ()):
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]

    def _ask(self, checkpoint: str) -> set[str]:
        names = needed_by(self.path.parent / checkpoint)
        if fnmatchcase(checkpoint, "step-*[0-9].h5"):  # Any other may change without the run's holder knowing.
            self._needs[checkpoint] = list(map(sys.intern, names))  # Most need the same.
            self._users.update(self._needs[checkpoint])
        return names

    def _checkpoints(self, going: Collection[Path]) -> set[str]:
        """The names of all that lies beside the folder of tensors."""
        leaving = (path.name for path in going if path.parent == self.path.parent)
        return set(os.listdir(self.path.parent)).difference(leaving)

    def remove_unneeded(self) -> None:
        for path in self.unneeded():
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is open.
                path.unlink()
