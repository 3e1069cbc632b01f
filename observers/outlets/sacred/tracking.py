"""`milepost.track`: our journal and mirror for a Sacred experiment that knows nothing of Milepost.

Once the run has begun, nothing here may fail a script that stock Sacred would complete.
"""

import threading
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Integral
from typing import Any

from sacred import Experiment
from sacred.run import Run
from sacred.utils import SacredError, SacredInterrupt

from milepost.core.errors import UsageError
from milepost.core.ranks.group import alone, place
from milepost.core.run.attempt import Attempt
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import claim
from milepost.core.run.opening.naming import new_name
from milepost.core.run.recording.values import MAX_STEP, scalar
from milepost.core.store.files import StrPath
from milepost.core.store.root import resolve_root
from milepost.observers.outlets.mirrors import ChosenMirrors, choose_mirrors
from milepost.observers.outlets.sacred.bridge import SacredBridge
from milepost.observers.outlets.sacred.omissions import Omissions
from milepost.observers.outlets.sacred.options import check_queue, checked_options


class OptionError(UsageError, SacredError):
    """Sacred's command line prints it without a traceback."""

    def __init__(self, message: str) -> None:
        SacredError.__init__(self, message, print_traceback=False)


class _LenientLog:
    """`log_scalar` for an attempt without a loop. Its step is the furthest that a point has named."""

    def __init__(self, attempt: Attempt, omissions: Omissions) -> None:
        self._attempt = attempt
        self._omissions = omissions
        self._places: dict[str, int] = {}
        self._logging = threading.RLock()  # No two threads may count the same place. A signal handler may log too.

    def __call__(self, name: Any, value: Any, step: Any) -> tuple[Any, Any]:
        """Store what can be stored. Other observers get the value and step as they were given."""
        try:
            self._attempt.loop.require_open()  # Before the lock, which a forked child may have inherited as held.
            with self._logging:
                self._store(str(name), value, step)
        except Exception as error:
            self._omissions.failed(f"a point of {name!r:.80}", error)
        return value, step

    def _store(self, name: str, value: Any, step: Any) -> None:
        at = self._place(name, step)
        self._places[name] = at  # A value that is left out takes up its step all the same, as it does in Sacred.
        if not isinstance(value, Decimal):
            value = scalar(name, value)
        self._attempt.log_at(name, float(value), at)
        loop = self._attempt.loop
        loop.step = max(loop.step, at)
        loop.point_step = loop.step

    def _place(self, name: str, step: Any) -> int:
        following = min(self._places.get(name, -1) + 1, MAX_STEP)
        if step is None:
            return following
        try:
            number = int(step) if isinstance(step, Integral) else float(scalar(name, step))
            at = round(number)
        except (ArithmeticError, TypeError, ValueError):
            at = None
        if at is None or abs(at) > MAX_STEP:
            self._omissions.warn(
                f"the place of {name!r}",
                f"a step of {name!r:.80} is no number of 64 bits, so its point is drawn one past the one before",
            )
            return following
        if at != number:
            self._omissions.warn(f"the steps of {name!r}", f"the steps of {name!r:.80} are rounded to whole numbers")
        return at


def track(experiment: Experiment, mongo: str | None = None, *, root: StrPath | None = None) -> None:
    """Record each run of a Sacred experiment in a run folder, in place of a `MongoObserver`.

    The run is also mirrored to the bucket of `MILEPOST_BUCKET_URL`.

    Args:
        experiment: The `sacred.Experiment`.
        mongo: The database that mirrors the run, unless `-m` names one. The default is `MILEPOST_MONGO_URL`.
        root: The folder that holds the runs. The default is `MILEPOST_ROOT`, or else `./runs`.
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
            is_recorded = not (made.unobserved or made.queue_only)
            mirrors = choose_mirrors(database) if is_recorded else None
        except UsageError as error:
            raise OptionError(str(error)) from None
        if mirrors is None:
            made()
        else:
            _record(made, root, mirrors)
        return made

    experiment.run = run  # type: ignore[method-assign]


def _record(run: Run, root: StrPath | None, mirrors: ChosenMirrors) -> None:
    omissions = Omissions()
    title = str(run.experiment_info["name"]) or "run"
    name = None
    if place()[1] > 1:  # The environment would give all ranks the same.
        name = new_name(title)
    launch = Launch(
        name=name,
        root=resolve_root(root),
        config=omissions.entries(run.config, "the config"),
        experiment=title,
        method="sacred",
        meta=omissions.entries(run.meta_info, "the command line"),
        has_state=False,
        interruptions=(SacredInterrupt,),
    )
    with alone():  # Under torchrun the script sets up torch.distributed itself, and each rank is a Sacred run.
        claimed = claim(launch, mirrors)
    ending = None
    try:
        attempt = claimed.begin({})
        SacredBridge(run, claimed, _LenientLog(attempt, omissions)).call()
    except BaseException as error:
        ending = error
        raise
    finally:
        with omissions.storing("the end of the run"):
            claimed.close(ending)
