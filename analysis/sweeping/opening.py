"""Holding a sweep: its lock, its origin, and whether its record can grant what the command line asks for."""

import math
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from milepost.analysis.sweeping.settings import (
    MAX_TRIALS,
    Range,
    Setting,
    check_command,
    parse_setting,
    refuse_unknown,
    split_settings,
)
from milepost.core.errors import NotFoundError, UsageError, require_extra, suggest
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.files import remove_leftovers, write_file, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_metric_name
from milepost.core.store.plain_data.redaction import HIDDEN, redact_command
from milepost.core.store.records import Checkpoint, Parent
from milepost.core.store.references import find_checkpoint, history_of, home_of
from milepost.core.store.source import RunSource
from milepost.core.store.sweeps import Origin, Sweep, SweepFolder, Trial, sweep_names


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    texts: Sequence[str]  # Those of `--set`.
    metric: str
    mode: Literal["min", "max"]
    origin: str | None
    trials: int | None
    halving: bool
    length: int | None
    run: str | None

    def checked_settings(self) -> dict[str, Setting]:
        """It refuses all that can be refused without a look at the runs."""
        if not self.texts or not self.command:
            raise UsageError("a sweep needs settings and a command: --set lr=0.01,0.003 … -- python train.py --lr {lr}")
        check_metric_name(self.metric)
        settings = {key: parse_setting(key, text) for key, text in split_settings(self.texts).items()}
        check_command(self.command, settings)
        if any(isinstance(setting, Range) for setting in settings.values()):
            if self.trials is None:
                raise UsageError("a range has no end of values, so say how many to try, with --trials N")
            require_extra("optuna", extra="sweep", purpose="a range")
        count = self.count(settings)
        if count > MAX_TRIALS:
            raise UsageError(f"these are {count:,} trials, and a sweep has at most {MAX_TRIALS:,}. Lower --trials")
        return settings

    def count(self, settings: Mapping[str, Setting]) -> int:
        size: float = 1
        for setting in settings.values():
            if isinstance(setting, Range):
                size = math.inf
                break
            size *= len(setting)
        return int(min(size, self.trials or math.inf))


@contextmanager
def driving(folder: SweepFolder) -> Iterator[None]:
    with writing(folder.path):
        if not folder.lock.acquire():
            raise UsageError(f"sweep {folder.name!r} is being driven by another command, and has one at a time")
    try:
        remove_leftovers(folder.path)
        yield
    finally:
        folder.lock.release()


def require_sweep(folder: SweepFolder) -> None:
    if not folder.exists():
        raise NotFoundError(
            f"there is no sweep {folder.name!r} in {folder.root}.{suggest(folder.name, sweep_names(folder.root))} "
            "To start one, give --set, --minimize or --maximize, and the command"
        )


def settle(folder: SweepFolder, request: Request, settings: Mapping[str, Setting]) -> Sweep:
    """The stored sweep with what may change about it, or else a new one."""
    command = redact_command(request.command)
    texts = split_settings(request.texts)
    stored = folder.stored() if folder.exists() else None
    if stored is None or not any(trial.job or RunFolder(folder.root / trial.name).exists() for trial in stored.trials):
        origin = None
        if request.origin is not None:
            origin = find_origin(folder.root, request.origin)
        stored = Sweep(folder.name, time.time(), command, texts, request.metric, request.mode, origin)
    advice = f"Choose another name, or start again after `{folder.removal_command()}`"
    if command != stored.command:
        raise UsageError(
            f"sweep {folder.name!r} was started with the command `{shlex.join(stored.command)}`, and all its trials "
            f"must have the same. {advice}. To train a trial for longer, use --continue"
        )
    if not _has_origin(folder.root, stored.origin, request.origin):
        was = "fresh"
        if stored.origin is not None:
            was = f"from {stored.origin.run}@{stored.origin.step}"
        raise UsageError(f"the trials of sweep {folder.name!r} start {was}. {advice}")
    if request.length is not None and stored.origin is not None and request.length <= stored.origin.step:
        raise UsageError(f"--length is a trial's last step, so it must lie after step {stored.origin.step}")
    trials = stored.trials
    if request.metric != stored.metric:  # They are read again from the runs that are still there.
        trials = [replace(trial, score=None, rungs=[]) for trial in trials]
    return replace(
        stored,
        settings=texts,
        metric=request.metric,
        mode=request.mode,
        halving=request.halving,
        trials=trials,
        count=request.count(settings),
        length=request.length,
        run=request.run,
    )


def command_to_continue(sweep: Sweep, names: Sequence[str], given: Sequence[str] | None) -> Sequence[str]:
    known = [trial.name for trial in sweep.trials]
    for name in names:
        if name not in known:
            raise NotFoundError(f"sweep {sweep.name!r} has no trial {name!r}.{suggest(name, known)}")
    if not given:  # A stored command is never run, since the record may be a stranger's.
        raise UsageError(f"--continue needs the command after --. The sweep's was: {shlex.join(sweep.command)}")
    if any(HIDDEN in word and word in sweep.command for word in given):
        raise UsageError(f"the command has a secret, which is not stored. Put it back in place of {HIDDEN}")
    refuse_unknown(given, sweep.settings)
    return given


def refuse_stranger(folder: SweepFolder, trial: Trial) -> None:
    run = RunFolder(folder.root / trial.name)
    if not run.exists():
        return
    own = next((attempt for attempt in run.attempts() if attempt.inherited_from is None), None)
    if own is None or own.meta.get("sweep") != {"name": folder.name, "values": trial.values}:
        raise UsageError(
            f"there is a run {trial.name!r} already, and it is not that trial of this sweep. "
            "Give the sweep another name, or move the run with `milepost mv`"
        )


def find_origin(root: Path, text: str) -> Origin:
    path = Path(os.path.abspath(find_checkpoint(root, text)))
    history = history_of(path)
    if history is None:
        raise UsageError(f"{text} lies in no run folder. A file that `milepost export RUN x.h5` wrote can be forked")
    run, position = history
    if path.is_relative_to(root):
        path = path.relative_to(root)
    return Origin(run.name, run.manifest().uid, position.step, text, str(path))


def _has_origin(root: Path, origin: Origin | None, text: str | None) -> bool:
    if origin is None or text is None:
        return origin is None and text is None
    if text == origin.request:  # `a` and `a@best` stay what they were when the sweep began.
        return True
    other = find_origin(root, text)
    return (other.uid, Path(other.checkpoint).name) == (origin.uid, Path(origin.checkpoint).name)


def hold_origin(root: Path, origin: Origin, held: ExitStack) -> tuple[Path, RunSource]:
    """Its checkpoint and its run. It is also pinned, since the parent may prune while no command drives the sweep."""
    path = root / origin.checkpoint
    if not path.exists():
        run = path.parent.parent
        name = RunFolder(run).name_now(Parent(origin.run, origin.uid, origin.step, origin.request))
        path = run.with_name(name or run.name) / path.relative_to(run)
    held.enter_context(holding(lambda: path))
    history = history_of(path) if path.exists() else None
    if history is None or history[0].manifest().uid != origin.uid:
        raise NotFoundError(f"no further trial can begin, since {origin.run}@{origin.step} is gone: {path}")
    home = home_of(path)
    if home is not None:
        pin = home[0].pin_path(Checkpoint(*home[1], path))
        with suppress(OSError):  # The run may be someone else's.
            pin.parent.mkdir(exist_ok=True)
            write_file(pin, b"")
    return path, history[0]
