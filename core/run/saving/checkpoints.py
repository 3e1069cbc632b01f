"""What the step loop asks of an attempt's checkpoints, and the variant that only restores."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from milepost.core.run.saving.policy import SavePolicy
from milepost.core.run.saving.run_state import RunState


class Checkpoints(Protocol):
    """A save has three stages: `copy` holds the state, `release` starts its write, `poll` or `wait` sees it end."""

    state: RunState
    policy: SavePolicy
    saved_step: int | None  # That of the newest copy, whether it is held, being written or durable.
    durable_step: int | None
    stall: float  # The seconds that training has waited for saves.

    @property
    def is_holding(self) -> bool: ...

    @property
    def is_writing(self) -> bool:
        """Whether a save has been released, and nobody has seen it end yet."""

    @property
    def has_news(self) -> bool:
        """Whether that save has ended, so that `poll` has something to do."""

    def expect(self, first: int, last: int) -> None:
        """The attempt began at step `first`, and a loop is about to run to `last`."""

    def copy(self, step: int, capture: Callable[[], Mapping[Any, Any]], *, autosave: bool, together: bool) -> None:
        """Wait for the save in flight, and then copy what `capture` gives.

        `together` promises that every rank is making this call, so that each can copy only its share.
        """

    def drop_copy(self) -> None: ...

    def release(self, covers_until: float, on_news: Callable[[], None]) -> None:
        """Start the write. When that has ended, `on_news` is called on any thread.

        The points that its step logs after the time `covers_until` are logged again by a resume.
        """

    def poll(self) -> None:
        """If the save in flight has ended, announce it or raise its failure."""

    def wait(self) -> None:
        """Wait for all that is being written, and then do as `poll` does."""

    def save_snapshot(self, step: int, state: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        """Collective. Copy a part of the state as an EMA snapshot, which is durable before any later checkpoint."""


class UnsavedCheckpoints:
    """The state may be restored, but is never written: in a replay, and in a launch that stores none."""

    is_holding = False
    is_writing = False
    has_news = False

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.policy = SavePolicy(None, math.inf, time.monotonic)
        self.saved_step: int | None = None
        self.durable_step: int | None = None
        self.stall = 0.0

    def expect(self, first: int, last: int) -> None: ...
    def copy(self, step: int, capture: Callable[[], Mapping[Any, Any]], *, autosave: bool, together: bool) -> None: ...
    def drop_copy(self) -> None: ...
    def release(self, covers_until: float, on_news: Callable[[], None]) -> None: ...
    def poll(self) -> None: ...
    def wait(self) -> None: ...
    def save_snapshot(self, step: int, state: Mapping[str, Any], meta: Mapping[str, Any]) -> None: ...
