"""Folders that one of pytest's worker processes fills, and all of them read."""

import fcntl
import os
import shutil


def made_once(tmp_path_factory, name, fill):
    """The session's folder of this name. The first worker to ask calls `fill(folder)`, and the others wait for it."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    folder = base / f"shared-{name}"
    done = base / f"shared-{name}.done"
    with open(base / f"shared-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)  # Another worker's try may have failed.
            folder.mkdir()
            fill(folder)  # In its final place, since runs record paths.
            done.touch()
    return folder
