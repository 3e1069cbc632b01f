"""W&B's rules for steps: a row gathers values until it is committed, or a later step is given."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from milepost.adapters.wandb.summary import Summaries, matching
from milepost.adapters.wandb.unsupported import omissions
from milepost.core.run.counting.step_counter import StepCounter


class Rows:
    """`step` is that of the open row. `axes` has `define_metric`'s step metrics, by name or pattern."""

    def __init__(self, counter: StepCounter, step: int, summaries: Summaries, axes: dict[str, str]) -> None:
        self.step = step
        self.last_step = max(step - 1, 0)  # That of the newest row with any values.
        self.lock = threading.RLock()
        self.unsynced: set[str] = set()  # The names and patterns that have `step_sync=False`.
        self._counter = counter
        self._summaries = summaries
        self._axes = axes
        self._open: dict[str, Any] = {}
        self._written: set[str] = set()  # The names of the open row that `write_open` has taken from it.
        self._is_open_old = False

    def add(self, values: dict[str, Any], step: int | None, commit: bool | None) -> None:
        if commit is None:
            commit = step is None
        with self.lock:
            if step is not None and step < self.step:
                return self._add_earlier(values, step, commit)
            if step is not None and step > self.step:
                self._move_to(step)
            if not commit:  # Another thread may write them, which must not read a GPU.
                values = values | {name: one.item() for name, one in values.items() if isinstance(one, Tensor)}
            self._summaries.note(values)
            self._open.update(values)
            self.last_step = self.step
            if commit:
                self._move_to(self.step + 1)

    def add_event(self, values: dict[str, Any], axis: str, place: int) -> None:
        """One of TensorBoard's. Those of one `place` on the axis share a row."""
        with self.lock:
            names = self._written.union(self._open)
            if axis in names and (self._summaries.last.get(axis) != place or not names.isdisjoint(values)):
                self._move_to(self.step + 1)
                names = set()
            if axis not in names:
                values = {**values, axis: float(place)}
            self.add(values, None, commit=False)

    def _add_earlier(self, values: dict[str, Any], step: int, commit: bool) -> None:
        """W&B would drop these."""
        counter = self._counter
        self.write_open()
        had_gone_back = counter.has_gone_back
        counter.log(values, step)
        if counter.has_gone_back and not had_gone_back:
            self._summaries.note(values)
            self.step = step
            self.last_step = step
            self._written = set(values)
            if commit:
                self._move_to(step + 1)
        elif not counter.may_go_back:
            omissions.warn(
                "an earlier step",
                f"step {step} is logged after step {self.step}. W&B would drop such points; here they are kept",
            )

    def _move_to(self, step: int) -> None:
        self._close_row()
        self.step = step

    def _close_row(self) -> None:
        """A curve that has a step metric gets that metric's last value into its row."""
        names = self._written.union(self._open) if self._axes else set()
        synced = {pattern: axis for pattern, axis in self._axes.items() if pattern not in self.unsynced}
        for axis in {matching(name, synced) for name in names} - names:
            if axis in self._summaries.last:
                self._open[axis] = self._summaries.last[axis]
        self.write_open()
        self._written.clear()

    def write_open(self) -> None:
        with self.lock:
            row = self._open
            self._open = {}
            self._is_open_old = False
            if row:
                self._written.update(row)
                self._counter.log(row, self.step)

    def write_if_old(self) -> None:
        """Called now and then, so that a row which stays open for an epoch is seen, and outlives a kill."""
        with self.lock:
            if self._is_open_old:
                self.write_open()
            self._is_open_old = bool(self._open)


def keep_calling(action: Callable[[], None], seconds: float, until: threading.Event) -> None:
    def work() -> None:
        while not until.wait(seconds):
            with omissions.storing("the open row"):
                action()

    threading.Thread(target=work, name="milepost-wandb", daemon=True).start()
