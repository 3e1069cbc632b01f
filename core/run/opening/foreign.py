"""Refusing a run's name if another tool's files have it, with a way out that loses none of them."""

import itertools
import os
import shlex

from milepost.core.run.opening.resuming import NameTakenError
from milepost.core.store.folder import CREATING_NAME, MANIFEST_NAME, RunFolder, is_stock_folder


def refuse_foreign(folder: RunFolder) -> None:
    path = folder.path
    names = folder.contents()
    after_moving = ""
    if os.path.lexists(path) and not path.is_dir():
        found = "is a file" if path.exists() else "is a link that leads nowhere"
    elif is_stock_folder(path):
        found = "was written by Sacred's FileStorageObserver"
    elif not names or CREATING_NAME in names or (MANIFEST_NAME in names and not _has_foreign_manifest(folder)):
        return
    elif "attempts" in names and MANIFEST_NAME not in names:
        found = f"has attempts but no {MANIFEST_NAME}, as a damaged run would (see `milepost verify`)"
    elif any(path.glob("*tfevents*")) or any(path.glob("*/*tfevents*")):
        found = "holds TensorBoard's event files"
        after_moving = "\nTo have their curves as a run:\n  milepost import {}"
    else:
        found = f"holds {min(names)!r}, which is no part of a run"
    spare_names = (f"{path.name}-old{number or ''}" for number in itertools.count())
    free_path = next(one for one in map(path.with_name, spare_names) if not os.path.lexists(one))
    spare = shlex.quote(str(free_path))
    raise NameTakenError(
        f"{path} {found}, so run {path.name!r} cannot be there. Nothing was changed. Choose another name or root, "
        f"or move it aside:\n  mv {shlex.quote(str(path))} {spare}{after_moving.format(spare)}"
    )


def _has_foreign_manifest(folder: RunFolder) -> bool:
    """Other tools call a file `run.json` too. A run of ours has more, even if it is damaged."""
    return not folder.contents() & {"attempts", "checkpoints", "sources"}
