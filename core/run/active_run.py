"""What `milepost.start` returns."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from milepost.core.errors import UsageError
from milepost.core.run.attempt import Attempt
from milepost.core.run.counting.step_counter import StepCounter
from milepost.core.run.exits import ExitHook
from milepost.core.run.loops import Loop, SizedLoop, each_batch, each_epoch, each_step
from milepost.core.run.reentry import guarded
from milepost.core.store.files import StrPath
from milepost.core.store.orders import scratch_folder

_Batch = TypeVar("_Batch")


class _Log(Protocol):
    def __call__(self, values: Mapping[str, Any], step: int | None = None) -> None: ...


class ActiveRun:
    """A run that this process is training. Use it in a `with` block, and train in a loop over `steps` or `batches`.

    Attributes:
        log: `run.log(values, step=None)` records a dict of numbers, NumPy scalars or one-element tensors at the current
            step, as float64. A value may also be an `Image`, a `Histogram` or a `Text`, a list of those, or a dict of
            more names. Without a loop the calls count the steps, or give them as `step`. In a loop, `step` is where the
            points are drawn. Any thread may call it.
    """

    log: _Log

    def __init__(self, counter: StepCounter, path: Path) -> None:
        self._counter = counter
        self._path = path
        self._handled_before = sys.exception()
        self.log = counter.log  # Not a method of its own, whose call every step would pay for.
        self._at_exit = ExitHook(counter.close_at_exit)

    def __enter__(self) -> Self:
        self._at_exit.cancel()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._at_exit.cancel()
        self._counter.close(error)

    def close(self) -> None:
        """End the run as its `with` block would, so as failed if an exception is under way. Later calls do nothing."""
        error = sys.exception()
        self.__exit__(None, None if error is self._handled_before else error, None)

    @property
    def _attempt(self) -> Attempt:
        return self._counter.attempt

    def _looping(self, each: Callable[[Attempt, Any], Iterator[_Batch]], over: Any) -> Callable[[], Iterator[_Batch]]:
        self._counter.begin_loop()
        attempt = self._attempt
        self.log = attempt.log
        if attempt.loop.sentry is None:
            return partial(each, attempt, over)
        return partial(guarded, attempt, partial(each, attempt, over), is_repeatable=not isinstance(over, Iterator))

    def __repr__(self) -> str:
        return f"ActiveRun({self.name!r}, step={self.step})"

    @property
    def name(self) -> str:
        """The run's name, also if Milepost has made it up."""
        return self._attempt.name

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._path

    @property
    def step(self) -> int:
        """The step in progress, or else the last one done."""
        loop = self._attempt.loop
        earlier = loop.bookmark.lead_in_step
        return loop.step if earlier is None else earlier

    @property
    def batch(self) -> int:
        """The index, from 0, of the batch that `batches` has given last. Unlike `enumerate`, it survives a resume."""
        return self._attempt.loop.bookmark.passes.index

    @property
    def replaying(self) -> bool:
        """Whether this step is only for comparing, so that the script may skip its side effects.

        That is so under `milepost check` and `milepost replay`, after a stop signal's save, and in code that the guard
        leaves behind.
        """
        return scratch_folder() is not None or self._attempt.loop.leaves_no_trace

    @property
    def resumed(self) -> bool:
        """Whether the state was restored from a checkpoint."""
        return self._attempt.resumed

    @property
    def result(self) -> Any:
        """Plain data to set, which is stored when the run completes."""
        return self._attempt.result

    @result.setter
    def result(self, value: Any) -> None:
        self._attempt.result = value

    def steps(self, last: int) -> Iterator[int]:
        """Yield the steps that remain, from 1 up to and including `last`.

        Saves and stop signals take effect between two steps. Step 0 and the last step are always saved. A larger `last`
        extends a finished run.
        """
        if not _is_count(last):
            raise UsageError(f"steps() takes the number of the last step, not {last!r}")
        return Loop(self._looping(each_step, int(last)))

    def epochs(self, epochs: int | range) -> SizedLoop[int]:
        """Yield the epochs that remain of `range(epochs)`, or of the range that is given as `epochs`.

        A resume re-enters the epoch of its checkpoint. The end is always saved. More epochs extend a finished run.
        """
        if not isinstance(epochs, range):
            if not _is_count(epochs):
                raise UsageError(f"epochs() takes a number of epochs or a range, not {epochs!r:.80}")
            epochs = range(int(epochs))
        return SizedLoop(self._looping(each_epoch, epochs), epochs)

    def batches(self, loader: Iterable[_Batch]) -> SizedLoop[_Batch]:
        """Yield the batches that remain of one pass over `loader`, a `DataLoader` or any iterable.

        Each batch is a step. The result has the loader's `len`, so it can be given to `tqdm`.
        """
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise UsageError(f"batches() takes a DataLoader or another iterable, not a {type(loader).__name__}")
        return SizedLoop(self._looping(each_batch, loader), loader)

    def save(self) -> None:
        """Copy the state for a checkpoint of this step. Call it after the step's last change of state.

        The copy is written in the background when the step ends, so later points of the step belong to it. Between two
        epochs, the copy is taken just before the next batch, or at `wait`.
        """
        self._counter.save()

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable.

        After `save` and `wait` a resume does not execute the step again, so log first.
        """
        self._counter.wait()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store `content`, which is bytes or the path of a file to copy, under `name` with the current step."""
        self._attempt.add_artifact(name, content)

    def alert(self, text: str, title: str | None = None, level: str = "warning") -> None:
        """Log `text`, keep it with the run, and send it to `MILEPOST_ALERT_URL`.

        It may have a `title`. Its `level` is "info", "warning" or "error".
        """
        self._attempt.alert(text, title, level)


def _is_count(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not value % 1 and not value < 0
