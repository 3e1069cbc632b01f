"""The loop of steps that every writer offers. This base class records nothing."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from operator import countOf
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Protocol, Self

from milepost.core.checkpoint.encode import check_storable
from milepost.core.checkpoint.state import RESERVED, capture, restore
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import current_ranks
from milepost.core.rng import branched_rng, capture_rng, restore_rng
from milepost.core.run.recording.points import PointPool, Row
from milepost.core.run.recording.reduction import Reduction
from milepost.core.run.recording.values import Scalar, scalar
from milepost.core.run.saving.hyperparameters import apply_changes, changed_settings, constructed_settings
from milepost.core.run.saving.origin import Origin
from milepost.core.run.saving.progress import moved_since, progress_of
from milepost.core.run.signals import Stopped, StopSignals

_PLAIN = frozenset((float, int))
_WROTE_APART = "called run.wait(), or run.save() outside a step", "Call it on every rank."
_LEFT_APART = "left the loop", "Decide on `break` by a value that is the same on every rank."

# Edits the loaded state before it is restored. The flag says whether this is where a fork leaves its parent.
Adapter = Callable[[Origin, bool], None]


class SaveListener(Protocol):
    def before_copy(self, step: int) -> None: ...
    def after_copy(self, step: int) -> None: ...
    def after_commit(self, step: int, path: Path) -> None: ...


class Writer:
    """Used in a `with` block: `begin` with the state, then `log` and `save` within `steps`."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.name = name
        self.step = 0
        self.result: Any = None
        self.resumed = False
        self.has_history = False  # Known before `begin`: whether there is a checkpoint to continue from.
        self.stall = 0.0  # Seconds that the loop has waited for saves.
        self.listener: SaveListener | None = None
        self._state: Mapping[Any, Any] = {}
        self._signals = StopSignals()
        self._rng: dict[str, Any] | None = None
        self._rng_after_loop: dict[str, Any] | None = None
        self._restored_progress: dict[str, int] = {}
        self._first_step = 0
        self._log_step = 0  # Set-up code runs again in every attempt, and always logs at step 0.
        self._in_set_up = True
        self._in_step = self.closed = False
        self._idle_until = 0  # Before this step, only a signal or the clock leaves anything to do between steps.
        self._clock = clock
        self._save_due = math.inf  # When the clock asks for a save.
        self.ranks = current_ranks()
        self._pool = PointPool(self.ranks) if self.ranks.size > 1 else None

    def __enter__(self) -> Self:
        self._signals.install()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._signals.deferring = True
        try:
            self._close(error)
        finally:
            self.closed = True
            self._signals.uninstall()

    @property
    def stop_requested(self) -> bool:
        """Never true among several ranks, which agree on stopping only between steps."""
        return self._signals.received is not None and self.ranks.size == 1

    @property
    def stopped(self) -> Stopped | None:
        return Stopped(self._signals.received) if self._signals.received else None

    def begin(
        self,
        state: Mapping[Any, Any],
        *,
        adapt: Adapter | None = None,
        arithmetic: Mapping[str, Any] | None = None,
        strategies: Sequence[str] = (),
    ) -> None:
        """Register what checkpoints hold, and restore it if there is something to continue."""
        if RESERVED in state:
            raise UsageError(f"the name {RESERVED!r} in `state` is reserved")
        self._state = state
        self._settings = constructed_settings(state)
        check_storable(capture(state))

    def steps(self, last: int) -> Iterator[int]:
        """The steps that remain up to and including `last`. Saves and stop signals take effect between them."""
        if isinstance(last, bool) or not isinstance(last, Real) or last % 1 or last < 0:
            raise UsageError(f"steps() takes the number of the last step, not {last!r}")
        self._require_open()
        return self._steps(int(last))

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers, NumPy scalars or one-element tensors at the current step."""
        if self.closed:
            self._require_open()
        try:
            numbers: Any = [*values.values()]
        except AttributeError:
            raise UsageError(f"log() takes a dict of names and values, not a {type(values).__name__}") from None
        plain = countOf(map(type, numbers), float) == len(numbers)
        if not plain:
            numbers = [value if type(value) in _PLAIN else scalar(name, value) for name, value in values.items()]
            plain = _PLAIN.issuperset(map(type, numbers))
        if self._pool is not None:
            self.log_reductions({name: Reduction("mean", one, 1) for name, one in zip(values, numbers, strict=True)})
        elif values and self._log_step >= self._first_step:
            self._record([*values], numbers, plain)

    def log_reductions(self, values: Mapping[str, Reduction]) -> None:
        """Among several ranks: log this one's share of each point."""
        if self._pool is not None and values and self._log_step >= self._first_step:
            self._pool.add(self._log_step, values)

    def attach(self, values: Mapping[str, Any], checkpoint: Path | None = None) -> None:
        """Add scores at the step of one of the run's checkpoints, or at its last, replacing none. Also when closed."""

    def add_artifact(self, name: str, content: bytes | str | os.PathLike[str], **details: Any) -> None:
        """Store bytes, or a copy of the file at a path, with the current step."""

    def save(self) -> None:
        """Copy the state for a checkpoint of this step, which is then written in the background."""

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable."""

    def wait_after_failure(self) -> None:
        """As `wait`, for a rank that cannot count on the others any more."""

    def flush(self) -> None:
        """Make every point so far visible to readers."""

    def ensure_saved(self) -> None:
        """Return once the current step has a durable checkpoint."""

    def _steps(self, last: int) -> Iterator[int]:
        signals, clock = self._signals, self._clock
        signals.deferring = True
        self._idle_until, self._in_set_up = 0, False
        try:
            self._log_step = max(self._log_step, min(self.step, last))
            if self._rng is not None and last >= self.step:
                restore_rng(self._rng)  # Only now, so that set-up code draws the same numbers in every attempt.
                self._rng = None
                if moved := moved_since(self._restored_progress, self._state):
                    self._mark_inexact(
                        f"code outside the steps has advanced {', '.join(moved)} since the restore. "
                        "Do that within a step, or before `start`"
                    )
            while True:
                if self.step >= self._idle_until or signals.received or clock() >= self._save_due:
                    self._in_step = False
                    stop, overdue = self._agree()
                    self._between_steps(last, overdue)
                    if stop := stop or (self.stop_requested and signals.received) or 0:
                        self.ensure_saved()
                        self._signals.received = stop  # It may have come to another rank.
                        raise Stopped(stop)
                    if self.step >= last:
                        self._rng_after_loop = self._rng_after_loop or capture_rng()
                        return
                    self._in_step, self._rng_after_loop = True, None
                self._log_step = self.step = self.step + 1
                yield self.step
        finally:
            signals.deferring = False

    def _agree(self, errand: Literal["step", "write", "leave"] = "step") -> tuple[int, bool]:
        """A stop signal's number or 0, and whether the clock asks for a save: the same on all ranks.

        Whatever a loop can do on some ranks only starts with this one call, since gloo hangs on calls that differ.
        """
        if self._pool is None:
            return self._signals.received or 0, self._save_is_overdue()
        wishes = self._signals.received or 0, self._save_is_overdue(), self._pool.due, not self._pool.on_host
        agreed = self.ranks.highest(*wishes, self._holds_copy(), errand == "step", errand == "write", errand == "leave")
        stop, overdue, exchange, on_gpu, copied, stepping, writing, leaving = agreed
        if stepping + writing + leaving > 1:
            self.exchange_points()
            self._collect()
            what, remedy = _WROTE_APART if writing else _LEFT_APART
            raise UsageError(
                f"at step {self.step} of run {self.name!r} some ranks {what}, and others did not. {remedy}"
            )
        if copied and not self._holds_copy():
            self._copy()
        if exchange or stop:
            self.exchange_points(but_newest=bool(on_gpu and not stop))
        return stop, bool(overdue)

    def exchange_points(self, *, but_newest: bool = False) -> None:
        """Among several ranks, which all call this: join and record what they have logged so far."""
        for row in self._pool.exchange(self.step - but_newest) if self._pool else ():
            self._record_row(row)

    def _restore(self, origin: Origin, adapt: Adapter | None, *, forking: bool) -> None:
        if adapt is not None:
            adapt(origin, forking)
        own = origin.state[RESERVED]
        restore(self._state, origin.state, str(origin.path))
        changes = changed_settings(own["optimizers"], self._settings)
        if forking:
            apply_changes(self._state, changes)
        elif changes:
            self._settings = own["optimizers"]
            listed = ", ".join(f"{change.key}={change.new!r} of {change.owner!r}" for change in changes)
            logger.warning(f"the checkpoint's settings replace {listed}. To change them, fork the run.")
        is_new_rank = self.ranks.rank >= origin.meta.get("world_size", 1)
        self._rng = branched_rng(own["rng"], self.ranks.rank) if is_new_rank and own["rng"] else own["rng"]
        if self._pool is not None:
            self._pool.clear()  # The set-up values logged so far are in the run already.
        self.step = self._first_step = origin.position.step
        self._restored_progress = progress_of(self._state)
        self.resumed = True

    def _mark_inexact(self, reason: str) -> None:
        logger.warning(f"this attempt is not exact, and may not match an unbroken run: {reason}")

    def _capture(self) -> dict[Any, Any]:
        # A resume runs the code outside the steps again, so what that code has drawn must not count twice.
        rng = self._rng or self._rng_after_loop or (None if self._in_set_up else capture_rng())
        return {**capture(self._state), RESERVED: {"rng": rng, "optimizers": self._settings}}

    def _require_open(self) -> None:
        if self.closed:
            raise UsageError(f"run {self.name!r} is closed: use it inside its `with` block")

    def _record(self, names: Sequence[str], values: Sequence[Scalar], plain: bool) -> None:
        """Store one row. Unless it is `plain`, some values are tensors on a GPU."""

    def _record_row(self, row: Row) -> None:
        """Store a row that the ranks have joined."""

    def _save_is_overdue(self) -> bool:
        return False

    def _holds_copy(self) -> bool:
        """Whether a copy of the state waits to be written."""
        return False

    def _copy(self) -> None:
        """Copy the state, and hold the copy."""

    def _collect(self) -> None:
        """Wait for the save in flight."""

    def _between_steps(self, last: int, overdue: bool) -> None:
        """Called before the first step, and after each one from `_idle_until` on."""

    def _close(self, error: BaseException | None) -> None:
        """Called once, with the exception that ends the `with` block."""
