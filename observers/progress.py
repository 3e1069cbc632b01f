"""Progress on the console: a bar on a terminal, plain lines elsewhere."""

import sys
import time
import warnings
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from rich.console import Console
from rich.live import Live
from rich.text import Text

from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.periodic import PeriodicCallback
from milepost.core.training.hooks.settings import checked
from milepost.core.transfer import Transfer

BUILT_IN_FIELDS = ("step", "rate", "eta")
_REDRAW_SECONDS = 0.1


class _Line(NamedTuple):
    """It is shown once its values have come from the device, which a step must not wait for."""

    pace: str
    names: list[str]
    values: Transfer


class ProgressCallback(PeriodicCallback):
    """Shows the step, the rate, the time left and what is logged with `prog_bar=True`.

    On a terminal this is one line on stderr, with prints above it. Otherwise lines go to stdout, also at the last step
    and after each validation.

    Args:
        every_n: Print a line every so many steps. The default is `trainer.logging_iter`.
    """

    _clock = staticmethod(time.monotonic)
    _first_rank_only = True
    _keeps_generators = True
    _joins_sanity = False

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        super().__init__(every_n)
        self._live: Live | None = None
        self._metrics: dict[str, float] = {}
        self._lines: deque[_Line] = deque()
        self._collisions: set[str] = set()
        self._first_step = 0
        self._step = 0
        self._began: float | None = None
        self._stepped = 0.0
        self._drawn = 0.0

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        self._close()
        self._first_step = iteration
        self._step = iteration
        self._stepped = self._clock()
        self._began = self._stepped
        console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
        if _is_terminal(sys.stderr) and console.is_interactive:
            # No refresh thread: it would compete for the GIL, and a data worker could fork while it holds a lock.
            # A stdout that goes to a file must keep going there.
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=_is_terminal(sys.stdout))
            with suppress(OSError):
                self._live.start()
            self._drawn = self._stepped
            self._show(self._pace())

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        self._step = iteration
        self._stepped = self._clock()
        if self._began is None:  # Called by hand, without `on_train_begin`.
            self._first_step = iteration
            self._began = self._stepped
        due = self._due(iteration) and not self._validates_at(iteration)  # Validation prints a line of its own.
        if due or (self._live is not None and self._stepped - self._drawn >= _REDRAW_SECONDS):
            self._drawn = self._stepped
            self._lines.append(self._line())
        self._show_lines(wait=False)

    def on_validation_end(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        self._step = iteration
        self._show_lines(wait=True)
        shown = dict(self._metrics)
        line = self._line()
        self._take(line)
        if idx == 0 or self._metrics != shown:
            self._show(line.pace)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._show_lines(wait=True)
        self._close()

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        self._close()

    def _validates_at(self, iteration: int) -> bool:
        settings = self._settings
        if not settings.validation_iter:
            return False
        return iteration % settings.validation_iter == 0 or iteration == settings.max_iter

    def _line(self) -> _Line:
        values = {} if self.trainer is None else dict(self.trainer.progress_metrics)
        for name in [name for name in BUILT_IN_FIELDS if name in values]:
            del values[name]
            if name not in self._collisions:
                self._collisions.add(name)
                warnings.warn(
                    f"the progress bar has a field {name!r} of its own, so the metric {name!r} is not shown "
                    "there. Log it under another name.",
                    stacklevel=2,
                )
        return _Line(self._pace(), list(values), Transfer(list(values.values())))

    def _take(self, line: _Line) -> None:
        self._metrics.update(zip(line.names, line.values.wait(), strict=True))

    def _show_lines(self, *, wait: bool) -> None:
        while self._lines and (wait or self._lines[0].values.has_arrived):
            line = self._lines.popleft()
            self._take(line)
            self._show(line.pace)

    def _pace(self) -> str:
        total = self._settings.max_iter
        position = f"step {self._step}"
        if total is not None:
            position += f"/{total}"
        fields = [position]
        steps = self._step - self._first_step
        if self._began is not None and steps > 0 and self._stepped > self._began:
            rate = steps / (self._stepped - self._began)
            if rate >= 1:
                fields.append(f"{rate:.1f} steps/s")
            else:
                fields.append(f"{1 / rate:.1f} s/step")
            if total is not None:
                fields.append(f"ETA {_duration(max(total - self._step, 0) / rate)}")
        return "  ".join(fields)

    def _show(self, pace: str) -> None:
        fields = [pace, *(f"{name}={value:.4g}" for name, value in self._metrics.items())]
        words = "".join(char if char.isprintable() else " " for char in "  ".join(fields))
        with suppress(OSError, UnicodeError):  # A closed pipe or a lost terminal must not end training.
            if self._live is None:
                print(words, flush=True)
            else:
                self._live.update(self._bar(words, self._live.console), refresh=True)

    def _bar(self, words: str, console: Console) -> Text:
        columns = console.width
        total = self._settings.max_iter
        line = Text(no_wrap=True, end="")
        if total:
            width = max(8, min(30, columns - len(words) - 2))
            done = min(width * self._step // total, width)
            full, empty = "#-" if console.options.ascii_only else "━─"
            line.append(full * done, "green").append(empty * (width - done) + " ", "dim")
        line.append(words)
        if console.options.ascii_only:
            line.truncate(columns - 1, overflow="crop")
        else:
            line.truncate(columns - 1, overflow="ellipsis")
        return line

    def _close(self) -> None:
        self._lines.clear()
        if self._live is None:
            return
        self._show(self._pace())
        live = self._live
        self._live = None
        with suppress(OSError):
            try:
                sys.stdout.flush()  # The bar holds back a print that has no newline yet.
                sys.stderr.flush()
            finally:
                live.stop()


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()


def _duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}"
