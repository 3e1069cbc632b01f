"""Where a command may write its result: anywhere but over a run."""

import os
from contextlib import suppress
from pathlib import Path

from milepost.core.errors import DamageError, UsageError
from milepost.core.store.files import local_path
from milepost.core.store.folder import RunFolder


def destination(out: Path, *, is_export: bool = False) -> Path:
    """`out`, unless writing it would destroy what no command can make again. Only an export replaces an export."""
    from milepost.core.store.history.packed_run import is_packed

    path = local_path(out, "the output")
    real = Path(os.path.realpath(path.parent), path.name)  # A link by that name is replaced, not followed.
    for folder in map(RunFolder, real.parents):
        if folder.owns(real):
            raise UsageError(f"{out} lies where run {folder.name!r} keeps its own files. Choose another place")
    with suppress(DamageError):  # `is_packed` raises this for any other kind of file.
        if not is_export and is_packed(path):
            raise UsageError(f"{out} is an exported run, which would be lost. Choose another name, or remove it first")
    return path


def destination_folder(out: Path) -> Path:
    """`out`, if it is new or empty. Files that were there would be lost, or be loaded along with the new ones."""
    folder = destination(local_path(out, "the output").resolve(), is_export=True)
    # A killed export leaves its hidden folder behind.
    if folder.is_file() or any(not entry.match(".*.tmp") for entry in folder.glob("*")):
        raise UsageError(f"{out} is there already, and is no empty folder. Choose another name, or remove it first")
    return folder
