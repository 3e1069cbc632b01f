"""What a launch does with a stored run: record an attempt in it, or replay it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.saving.origin import Start
from milepost.core.run.saving.run_state import Restored, RunState
from milepost.core.run.saving.saved_checkpoints import SaveListener
from milepost.core.store.folder import RunFolder


class SetUp(NamedTuple):
    """What is known once the caller has built its state, and that has been restored."""

    state: RunState
    restored: Restored | None
    listener: SaveListener | None
    arithmetic: Mapping[str, Any]
    strategies: Sequence[str]
    unchecked: Sequence[str]


class Purpose(Protocol):
    """Every rank has one, and calls its methods."""

    folder: RunFolder
    has_history: bool

    def find_start(self, state: RunState) -> Start | None:
        """The checkpoints to restore from, or None to begin at step 0."""

    def build_parts(self, holdings: Holdings, set_up: SetUp) -> Parts: ...
