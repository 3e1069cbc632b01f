"""Reading a folder that Sacred's `FileStorageObserver` wrote."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from milepost.analysis.stock import StockRun, well_formed, whole_step
from milepost.core.errors import DamageError
from milepost.core.store.records import Artifact, JournalId

_REWRITE_SECONDS = 0.1


class StockFolderRun(StockRun):
    """Named as its folder, which is Sacred's id."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"the Sacred run in {path}")
        self.path = path
        self._parsed: tuple[tuple[int, int], dict[str, Any]] | None = None

    @property
    def name(self) -> str:
        return self.path.name

    def all_artifacts(self) -> list[Artifact]:
        with well_formed(self.where):
            return [Artifact(str(name), 1, 0, str(name), "") for name in self._read("run.json").get("artifacts", ())]

    def read_artifact(self, artifact: Artifact) -> bytes:
        path = (self.path / artifact.file).resolve()
        if not path.is_relative_to(self.path.resolve()) or not path.is_file():
            raise DamageError(f"artifact {artifact.name!r} of {self.where} is not in its folder")
        return path.read_bytes()

    def names_in(self, journal: JournalId) -> list[str]:
        return list(self._metrics())

    def step(self) -> int:
        with well_formed(self.where):
            return max((whole_step(step) for metric in self._metrics().values() for step in metric["steps"]), default=0)

    def _entry(self) -> dict[str, Any]:
        entry = {**self._read("run.json"), "config": self._read("config.json"), "info": self._read("info.json")}
        # The record of a queued run holds no time.
        entry.setdefault("start_time", datetime.fromtimestamp((self.path / "config.json").stat().st_mtime, UTC))
        return entry

    def _metric(self, name: str) -> Mapping[str, Any] | None:
        return self._metrics().get(name)

    def _metrics(self) -> dict[str, Any]:
        """All curves share one file, which is parsed again only when it has changed."""
        try:
            status = (self.path / "metrics.json").stat()
        except FileNotFoundError:
            return {}
        stamp = status.st_mtime_ns, status.st_size
        if self._parsed is None or self._parsed[0] != stamp:
            self._parsed = stamp, self._read("metrics.json")
        return self._parsed[1]

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        if not path.exists():
            return {}
        with well_formed(str(path)):
            with suppress(ValueError):
                return dict(json.loads(path.read_bytes()))
            time.sleep(_REWRITE_SECONDS)  # Sacred rewrites the files of a live run in place.
            return dict(json.loads(path.read_bytes()))
