"""The recorder of a replay, which keeps the points and media that the run lacks."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from milepost.core.media.media_writer import Logged
from milepost.core.notices import logger
from milepost.core.run.recording.comparison import Comparison
from milepost.core.run.recording.values import Scalar
from milepost.core.store.additions import AdditionWriter, NewMedium, NewRow
from milepost.core.store.folder import RunFolder
from milepost.core.store.media import branch_media


class SideRecorder:
    """Writes what is new in `steps` to `additions`, where it waits until the whole replay has matched."""

    def __init__(self, folder: RunFolder, steps: range, comparison: Comparison, additions: AdditionWriter) -> None:
        self._steps = steps
        self._comparison = comparison
        self._additions = additions
        artifacts = folder.all_artifacts()
        self._known_artifacts = {artifact.name for artifact in artifacts}
        self._known_media = {(one.step, one.name) for one in branch_media(folder.branch(), artifacts)}
        self._numbers: Counter[tuple[int, str]] = Counter()

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        self.record_drawn(step, step, names, values)

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        if step not in self._steps:
            return
        points = zip(names, values, strict=True)
        new = {name: float(value) for name, value in points if self._comparison.is_new(step, name)}
        if new:
            self._additions.add(NewRow(step, at, new))

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return at  # Only Sacred's `log_scalar` has such points, and a replay is no Sacred run.

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        if step in self._steps and name not in self._known_artifacts:
            self._known_artifacts.add(name)
            logger.warning(f"a replay attaches only points and media, so the artifact {name!r:.200} is not kept")

    def add_medium(self, logged: Logged) -> None:
        key = logged.step, logged.name
        if logged.step in self._steps and key not in self._known_media:
            self._additions.add(NewMedium(logged.encode(self._numbers[key])))
            self._numbers[key] += 1
