"""The recorder of a replay, which adds the metrics that the run lacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from milepost.core.media.media_writer import Logged
from milepost.core.notices import logger
from milepost.core.run.launch import Replay
from milepost.core.run.recording.comparison import Comparison
from milepost.core.run.recording.values import Scalar
from milepost.core.store import lineage
from milepost.core.store.side_journals import SideJournals


class SideRecorder:
    """Writes new points to `journals`, where they stay hidden until the whole replay has matched."""

    def __init__(self, replay: Replay, comparison: Comparison, journals: SideJournals) -> None:
        self.attached: dict[str, None] = {}  # The names, in the order in which they came.
        self._first = replay.first
        self._segments = replay.folder.branch(replay.end)
        self._comparison = comparison
        self._journals = journals
        self._known_artifacts = {artifact.name for artifact in replay.folder.all_artifacts()}

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        if step < self._first:
            return
        points = zip(names, values, strict=True)
        new = {name: float(value) for name, value in points if self._comparison.is_new(step, name)}
        if new:
            self._journals.append(lineage.position_of(self._segments, step), new)
            self.attached.update(dict.fromkeys(new))

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        return None  # Only `run.log` has such rows, and a replay is the trainer's.

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return at  # Only Sacred's `log_scalar` has such points, and a replay is no Sacred run.

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        self._leave_out("artifact", name)

    def add_medium(self, logged: Logged) -> None:
        self._leave_out(logged.medium.kind, logged.name)

    def _leave_out(self, kind: str, name: str) -> None:
        if name not in self._known_artifacts:
            self._known_artifacts.add(name)
            logger.warning(f"a replay attaches only points, so the {kind} {name!r:.200} is not kept. Fork to keep it")
