"""The root: which folder it is, and which runs lie in it."""

import os
from pathlib import Path

from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store.files import StrPath, local_path, visible_names
from milepost.core.store.folder import CREATING_NAME, MANIFEST_NAME, RunFolder, is_stock_folder
from milepost.core.store.typed_folder import typed_folder


def resolve_root(root: StrPath | None = None) -> Path:
    advice = ". To mirror a folder of runs, set MILEPOST_BUCKET_URL or MILEPOST_MONGO_URL, or use `milepost sync`"
    path = local_path(root or os.environ.get("MILEPOST_ROOT") or "runs", "the root", advice)
    if path.is_absolute() or typed_folder() == Path.cwd():
        return path
    if path.is_file() or RunFolder(path).exists() or own_run_names(path):
        return path  # Milepost 0.1.0 kept runs in the job's folder, and resumed them there if `hydra.run.dir` is fixed.
    return Path(os.path.abspath(typed_folder() / path))


def run_names(root: Path) -> list[str]:
    return [name for name in visible_names(root) if os.path.isfile(f"{root}/{name}/{MANIFEST_NAME}")]


def own_run_names(root: Path) -> list[str]:
    return [name for name in run_names(root) if not is_stock_folder(root / name)]


def headless_run_names(root: Path) -> list[str]:
    """The runs that have lost their run.json, and which therefore no list shows."""
    folders = (RunFolder(root / name) for name in visible_names(root))
    return [
        folder.name
        for folder in folders
        if os.path.isdir(folder.attempt_path(1)) and not (folder.path / CREATING_NAME).exists() and not folder.exists()
    ]


def find_run(root: Path, name: str) -> RunFolder:
    """The run with this name under `root`, or else at this path."""
    for path in (root / name, local_path(name, "a run")):
        if name and os.path.isfile(path / MANIFEST_NAME):
            if is_stock_folder(path):
                raise UsageError(f"{path} was written by Sacred's FileStorageObserver, and can only be read")
            return RunFolder(path)
    raise NotFoundError(f"there is no run {name!r} in {root}.{suggest(name, run_names(root))}")
