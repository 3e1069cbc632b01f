"""`milepost.track`: our journal and mirror for a Sacred experiment that knows nothing of Milepost.

Once the run has begun, nothing here may fail a script that stock Sacred would complete.
"""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from sacred import Experiment
from sacred.run import Run
from sacred.utils import SacredError, SacredInterrupt

from milepost.core.errors import UsageError
from milepost.core.ranks.group import alone
from milepost.core.run.opening.launch import Launch
from milepost.core.run.opening.naming import new_name
from milepost.core.run.recording.values import scalar
from milepost.core.run.run_writer import Outlet, RunWriter
from milepost.core.run.signals import STOP_SIGNALS
from milepost.core.store.files import StrPath
from milepost.core.store.folder import resolve_root
from milepost.observers.outlets.mirrors import mirrors
from milepost.observers.outlets.sacred.bridge import SacredBridge
from milepost.observers.outlets.sacred.omissions import Omissions
from milepost.observers.outlets.sacred.options import check_queue, checked_options

_MAX_STEP = 2**63 - 2  # A journal's steps have 64 bits, and readers count one past the last.


class OptionError(UsageError, SacredError):
    """Sacred's command line prints it without a traceback."""

    def __init__(self, message: str) -> None:
        SacredError.__init__(self, message, print_traceback=False)


class _PointsOnly(RunWriter):
    """A run without state or a loop. Its step is the furthest that `log_scalar` has named."""

    interruptions = (*RunWriter.interruptions, SacredInterrupt)

    def __init__(self, launch: Launch, outlets: Sequence[Outlet], omissions: Omissions) -> None:
        super().__init__(launch, outlets)
        self._omissions = omissions
        self._places: dict[str, int] = {}
        self._logging = threading.RLock()  # A journal's steps must not go back. A signal handler may log too.
        self._ended = False
        self._process = os.getpid()

    def __enter__(self) -> Self:
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        super().__enter__()
        # Only a signal that would kill the process is ours. The script keeps its handlers and its KeyboardInterrupt.
        for number, handler in handlers.items():
            if handler not in (signal.SIG_DFL, None, signal.getsignal(number)):
                signal.signal(number, handler)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._process:
            return  # A forked child is leaving through `sys.exit`, and the run goes on in its parent.
        with self._logging:
            self._ended = True
        with self._omissions.storing("the end of the run"):
            super().__exit__(kind, error, trace)

    def log_anything(self, name: Any, value: Any, step: Any) -> tuple[Any, Any]:
        """Store what can be stored. Other observers get the value and step as they were given."""
        try:
            if os.getpid() != self._process:
                raise UsageError("it was logged in a forked process")
            with self._logging:
                if self._ended:
                    raise UsageError("it was logged after the run's end")
                self._log_point(str(name), value, step)
        except Exception as error:
            self._omissions.failed(f"a point of {name!r:.80}", error)
        return value, step

    def save(self) -> None:
        """There is no state to save."""

    def _log_point(self, name: str, value: Any, step: Any) -> None:
        # A value that is left out takes up its step all the same, as it does in Sacred.
        at = self._places[name] = self._place(name, step)
        self.log_at(name, float(value) if isinstance(value, Decimal) else value, at)
        self.step = self._log_step = max(self.step, at)

    def _place(self, name: str, step: Any) -> int:
        following = min(self._places.get(name, -1) + 1, _MAX_STEP)
        if step is None:
            return following
        try:
            number = int(step) if isinstance(step, Integral) else float(scalar(name, step))
            at = round(number)
        except (ArithmeticError, TypeError, ValueError):
            at = None
        if at is None or abs(at) > _MAX_STEP:
            self._omissions.warn(
                f"the place of {name!r}",
                f"a step of {name!r:.80} is no number of 64 bits, so its point is drawn one past the one before",
            )
            return following
        if at != number:
            self._omissions.warn(f"the steps of {name!r}", f"the steps of {name!r:.80} are rounded to whole numbers")
        return at


def track(experiment: Experiment, mongo: str | None = None, *, root: StrPath | None = None) -> None:
    """Record each run of `experiment` in a run folder, in place of a `MongoObserver`.

    It is mirrored to the database that `-m` names, or else `mongo`, or else `MILEPOST_MONGO_URL`.
    """

    def run(
        command_name: str | None = None,
        config_updates: dict[str, Any] | None = None,
        named_configs: Sequence[str] = (),
        info: dict[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Run:
        try:
            options = checked_options(experiment, options)
            database = options.pop("--mongo_db", None) or mongo
            made = experiment._create_run(command_name, config_updates, named_configs, info, meta_info, options)
            check_queue(made)
            recorded = not (made.unobserved or made.queue_only)
            outlets = mirrors(database) if recorded else []
        except UsageError as error:
            raise OptionError(str(error)) from None
        if recorded:
            _record(made, root, outlets)
        else:
            made()
        return made

    experiment.run = run  # type: ignore[method-assign]


def _record(run: Run, root: StrPath | None, outlets: Sequence[Outlet]) -> None:
    omissions = Omissions()
    title = str(run.experiment_info["name"]) or "run"
    config = omissions.entries(run.config, "the config")
    meta = omissions.entries(run.meta_info, "the command line")
    launch = Launch(new_name(title), resolve_root(root), config, title, "sacred", meta=meta, resume_command=None)
    with alone():  # Under torchrun the script sets up torch.distributed itself, and each rank is a Sacred run.
        writer = _PointsOnly(launch, outlets, omissions)
    with writer:
        writer.begin({})
        SacredBridge(run, writer, writer.log_anything).call()
