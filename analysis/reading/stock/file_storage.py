"""Reading a folder that Sacred's `FileStorageObserver` wrote."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from milepost.analysis.reading.stock.metrics_file import StockMetrics
from milepost.analysis.reading.stock.references import targets_in_sorted
from milepost.analysis.reading.stock.stock_run import StockRun, well_formed, whole_steps
from milepost.analysis.reading.stock.values import Decoder
from milepost.core.errors import DamageError
from milepost.core.store.records import Artifact, JournalId

_REWRITE_SECONDS = 0.1


class StockFolderRun(StockRun):
    """Named as its folder, which is Sacred's id."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"the Sacred run in {path}")
        self.path = path
        self._parsed: tuple[tuple[int, int], StockMetrics] | None = None

    @property
    def name(self) -> str:
        return self.path.name

    def all_artifacts(self) -> list[Artifact]:
        with well_formed(self.where):
            names = self._decoded("run.json").get("artifacts", ())
            return [Artifact(str(name), 1, 0, str(name), "") for name in names]

    def read_artifact(self, artifact: Artifact) -> bytes:
        path = (self.path / artifact.file).resolve()
        if not path.is_relative_to(self.path.resolve()) or not path.is_file():
            raise DamageError(f"artifact {artifact.name!r} of {self.where} is not in its folder")
        return path.read_bytes()

    def names_in(self, journal: JournalId) -> list[str]:
        return list(self._metrics().names)

    def step(self) -> int:
        metrics = self._metrics()
        with well_formed(self.where):
            return max(
                (step for name in metrics.names for step in whole_steps(metrics.column(name, "steps"))), default=0
            )

    def _entry(self) -> dict[str, Any]:
        entry = {
            **self._decoded("run.json"),
            "config": self._decoded("config.json"),
            "info": self._decoded("info.json"),
        }
        # The record of a queued run holds no time.
        entry.setdefault("start_time", datetime.fromtimestamp((self.path / "config.json").stat().st_mtime, UTC))
        return entry

    def _metric(self, name: str) -> Mapping[str, Any] | None:
        metrics = self._metrics()
        if name not in metrics.names:
            return None
        return {column: metrics.column(name, column) for column in ("steps", "values", "timestamps")}

    def _metrics(self) -> StockMetrics:
        """All curves share one file, which is parsed again only when it has changed."""
        try:
            status = (self.path / "metrics.json").stat()
        except FileNotFoundError:
            return StockMetrics({})
        stamp = status.st_mtime_ns, status.st_size
        if self._parsed is None or self._parsed[0] != stamp:
            with well_formed(self.where):
                self._parsed = stamp, StockMetrics(self._read("metrics.json"))
        return self._parsed[1]

    def _decoded(self, name: str) -> dict[str, Any]:
        stored = self._read(name)
        # Sacred copies the lists and dicts of a config, so only its other objects can be there twice.
        targets = targets_in_sorted(stored, only_objects=name == "config.json")
        return dict(Decoder(targets).plain(stored))

    def _read(self, name: str) -> dict[str, Any]:
        path = self.path / name
        if not path.exists():
            return {}
        with well_formed(str(path)):
            with suppress(ValueError):
                return dict(json.loads(path.read_bytes()))
            time.sleep(_REWRITE_SECONDS)  # Sacred rewrites the files of a live run in place.
            return dict(json.loads(path.read_bytes()))
