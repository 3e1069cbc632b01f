"""One rank's values of the guarded curve, each judged as soon as it is on the host."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.core.run.guarding.rule import WINDOW, Finding, judge
from milepost.core.run.recording.values import Scalar
from milepost.core.store.records import Decision
from milepost.core.transfer import Transfer


class Bad(NamedTuple):
    step: int
    value: float
    finding: Finding


class Watch:
    """`saved` is the `to_store` of step `base`. `decided` says what has been decided about a bad value, if anything."""

    def __init__(
        self, metric: str, saved: Mapping[str, Any] | None, base: int, decided: Callable[[Bad], Decision | None]
    ) -> None:
        self.metric = metric
        self.sound_step = base  # That of the newest value which was not bad.
        self._decided = decided
        self._history: deque[float] = deque(maxlen=WINDOW)
        self._waiting: deque[tuple[int, Scalar, Transfer | None]] = deque()
        if saved is not None and saved["metric"] == metric:
            self.sound_step = saved["sound step"]
            self._history.extend(saved["history"].tolist())
            self._waiting.extend((step, float(value), None) for step, value in saved["waiting"])

    @property
    def has_seen_any(self) -> bool:
        return bool(self._history or self._waiting)

    def add(self, step: int, value: Scalar) -> None:
        transfer = Transfer([value]) if isinstance(value, torch.Tensor) else None
        self._waiting.append((step, value, transfer))

    def first_bad(self, *, wait: bool) -> Bad | None:
        """It stays the first until something is decided about it. Only with `wait` are all values judged."""
        while self._waiting:
            step, given, transfer = self._waiting[0]
            if transfer is not None and not (wait or transfer.has_arrived):
                return None
            value = float(given) if transfer is None else transfer.wait()[0]
            finding = judge(value, self._history)
            if finding is None:
                self.sound_step = step
                self._history.append(value)
            else:
                decision = self._decided(Bad(step, value, finding))
                if decision is None:
                    return Bad(step, value, finding)
                if decision == "go on" and finding.cause == "spike":  # It may be the curve's new level.
                    self._history.append(value)
            self._waiting.popleft()
        return None

    def to_store(self) -> dict[str, Any]:
        """So that a resume judges as an unbroken run would. What is still on a device is copied with the state."""
        return {
            "metric": self.metric,
            "sound step": self.sound_step,
            "history": np.array(self._history, np.float64),
            "waiting": [(step, value) for step, value, _ in list(self._waiting)],
        }
