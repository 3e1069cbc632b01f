"""`wandb.save` and `wandb.restore`: a script's files as artifacts."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from milepost.adapters.wandb.unsupported import omissions, say_unsupported
from milepost.core.errors import NotFoundError, UsageError
from milepost.core.store.folder import RunFolder


class SavedFiles:
    """W&B follows a file as it changes. So each is stored when it is named, and at the end if it has changed."""

    def __init__(self, own_folder: Path, add: Callable[[str, Path], None]) -> None:
        self._own_folder = own_folder
        self._add = add
        self._followed: dict[tuple[str, str], None] = {}  # Patterns, each with the folder that names start from.
        self._stamps: dict[str, tuple[int, int]] = {}

    def save(self, pattern: Any, base: Any, policy: str, *, is_glob: bool) -> list[str]:
        if policy not in ("live", "end", "now"):
            raise UsageError(f"save takes the policy 'live', 'end' or 'now', not {policy!r}")
        pattern = os.fsdecode(pattern)
        if "://" in pattern:
            say_unsupported("wandb.save of a URL")
            return []
        path = Path(os.path.abspath(pattern))
        if base is None and path.is_relative_to(self._own_folder):
            base = self._own_folder
        elif base is None:
            base = path.parent.parent if os.path.isabs(pattern) else "."
        base = os.path.abspath(base)
        if not path.is_relative_to(base):
            raise UsageError(f"cannot save {pattern}, which lies outside base_path={base}")
        relative = str(path.relative_to(base))
        found = []
        for folder in dict.fromkeys([base, str(self._own_folder)]):
            wanted = relative if is_glob else glob.escape(relative), folder
            if policy != "now":
                self._followed[wanted] = None
            found += self._store(*wanted, is_due=policy != "end")
        return found

    def store_changed(self) -> None:
        for wanted in self._followed:
            self._store(*wanted, is_due=True)

    def _store(self, pattern: str, folder: str, *, is_due: bool) -> list[str]:
        paths = {name: Path(folder, name) for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))}
        files = {Path(name).as_posix(): path for name, path in paths.items() if path.is_file()}
        for name, path in files.items() if is_due else ():
            with omissions.storing(f"the file {name!r}"):
                status = path.stat()
                if self._stamps.get(name) != (status.st_mtime_ns, status.st_size):
                    self._add(name, path)
                    self._stamps[name] = status.st_mtime_ns, status.st_size
        return list(map(str, files.values()))


def restore_file(run: RunFolder, name: str, folder: Path, *, replace: bool) -> TextIO:
    path = folder / name
    if replace or not path.exists():
        found = [one for one in run.artifacts() if one.name == name]
        if not found:
            raise NotFoundError(f"run {run.name!r} has saved no file {name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(run.read_artifact(found[-1]))
    return open(path)
