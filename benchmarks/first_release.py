"""Milepost 0.1.0 as a contender. It is taken from the clone's history, so the clone must not be a shallow one."""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

COMMIT = "502da3c"
_PROJECT = Path(__file__).parents[1]


@contextmanager
def checked_out() -> Iterator[Path]:
    """The folder that has its package. As a command's `PYTHONPATH`, it comes before the installed Milepost."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", COMMIT], cwd=_PROJECT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder, "src")


@contextmanager
def worker() -> Iterator[ProcessPoolExecutor]:
    """A process in which `import milepost` gives 0.1.0. A function submitted to it may use only the names of then."""
    spawn = multiprocessing.get_context("spawn")
    with checked_out() as package, ProcessPoolExecutor(1, spawn, _prefer, (package,)) as process:
        yield process


def _prefer(package: Path) -> None:
    assert "milepost" not in sys.modules
    sys.path.insert(0, str(package))
