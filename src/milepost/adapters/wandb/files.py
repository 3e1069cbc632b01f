"""`wandb.save`, `wandb.restore` and `wandb.Artifact`: a script's files as artifacts."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, TextIO

from milepost.adapters.wandb.unsupported import omissions, say_unsupported, stand_in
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
        elif base is None and os.path.isabs(pattern):
            base = path.parent.parent
        elif base is None:
            base = "."
        base = os.path.abspath(base)
        if not path.is_relative_to(base):
            raise UsageError(f"cannot save {pattern}, which lies outside base_path={base}")
        relative = str(path.relative_to(base))
        if not is_glob:
            relative = glob.escape(relative)
        found = []
        for folder in dict.fromkeys([base, str(self._own_folder)]):
            if policy != "now":
                self._followed[relative, folder] = None
            found += self._store(relative, folder, is_due=policy != "end")
        return found

    def store_changed(self) -> None:
        for wanted in self._followed:
            self._store(*wanted, is_due=True)

    def _store(self, pattern: str, folder: str, *, is_due: bool) -> list[str]:
        paths = {name: Path(folder, name) for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))}
        files = {Path(name).as_posix(): path for name, path in paths.items() if path.is_file()}
        if is_due:
            for name, path in files.items():
                self._store_if_changed(name, path)
        return list(map(str, files.values()))

    def _store_if_changed(self, name: str, path: Path) -> None:
        with omissions.storing(f"the file {name!r}"):
            status = path.stat()
            stamp = status.st_mtime_ns, status.st_size
            if self._stamps.get(name) != stamp:
                self._add(name, path)
                self._stamps[name] = stamp


class Artifact:
    """Files that `log_artifact` stores as `NAME/FILE`. Add them with `add_file`, `add_dir` or `new_file`.

    Each is copied when it is added, as in W&B, since scripts delete a temporary file before they log the artifact. Only
    the `name` is stored: `type`, `description`, `metadata` and `others` are not.
    """

    def __init__(self, name: str, type: str = "", description: Any = None, metadata: Any = None, **others: Any) -> None:
        self.name = name
        self.type = type
        self.description = description
        self.metadata = dict(metadata or {})
        self._copies = tempfile.TemporaryDirectory(prefix="milepost-artifact-")
        self.files_by_name: dict[str, Path] = {}

    def __getattr__(self, name: str) -> Any:
        return stand_in("wandb.Artifact", name)

    def add_file(self, local_path: Any, name: str | None = None, *unused: Any, **options: Any) -> None:
        shutil.copyfile(local_path, self._place(name or Path(local_path).name))

    def add_dir(self, local_path: Any, name: str | None = None, *unused: Any, **options: Any) -> None:
        if not os.path.isdir(local_path):
            raise UsageError(f"add_dir takes a folder, and {local_path} is none")
        for inner, path in files_at(local_path).items():
            self.add_file(path, Path(name or "", inner).as_posix())

    @contextmanager
    def new_file(self, name: str, mode: str = "x", encoding: str | None = None, **options: Any) -> Iterator[IO[Any]]:
        with open(self._place(name), mode, encoding=encoding) as file:
            yield file

    def wait(self, timeout: Any = None) -> Self:
        return self

    def _place(self, name: str) -> Path:
        """A name is the script's text, and never becomes a path."""
        return self.files_by_name.setdefault(name, Path(self._copies.name, str(len(self.files_by_name))))


def files_at(place: Any) -> dict[str, Path]:
    """A file by its name, or the files of a folder by their paths in it."""
    path = Path(place)
    if path.is_file():
        return {path.name: path}
    if not path.is_dir():
        raise NotFoundError(f"there is no file or folder {path}")
    return {one.relative_to(path).as_posix(): one for one in sorted(path.rglob("*")) if one.is_file()}


def restore_file(run: RunFolder, name: str, folder: Path, *, replace: bool) -> TextIO:
    path = folder / name
    if replace or not path.exists():
        found = [one for one in run.artifacts() if one.name == name]
        if not found:
            raise NotFoundError(f"run {run.name!r} has saved no file {name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(run.read_artifact(found[-1]))
    return open(path)
