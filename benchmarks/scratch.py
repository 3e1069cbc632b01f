"""A temporary folder and a MongoDB server, in which each tracker gets a place of its own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.trackers import Tracker
from tests.support.mongod import Mongod

Kind = TypeVar("Kind", bound=Tracker)


class Scratch:
    def __init__(self, folder: Path, server: Mongod) -> None:
        self.folder, self._server = folder, server

    def tracker(self, kind: type[Kind], *, mongo: bool = False) -> Kind:
        folder = Path(tempfile.mkdtemp(prefix=kind.__name__, dir=self.folder))
        return kind(folder, self._server.url(folder.name) if mongo else None)

    def server_seconds(self) -> float:
        """The processor time that mongod has used."""
        return sum(psutil.Process(self._server.process.pid).cpu_times()[:2])


@contextmanager
def scratch() -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory() as name, Mongod(Path(name, "mongod")) as server:
        for variable in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            os.environ[variable] = os.path.join(name, variable.lower())
        for variable in ("MILEPOST_MONGO_URL", "TRACKIO_SERVER_URL", "TRACKIO_SPACE_ID", "TRACKIO_WEBHOOK_URL"):
            os.environ.pop(variable, None)
        yield Scratch(Path(name), server)
