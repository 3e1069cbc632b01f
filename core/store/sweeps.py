"""A sweep's record: what it tries, and how far each trial has got. The trials are ordinary runs."""

import dataclasses
import glob
import math
import os
import shlex
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from milepost.core.errors import DamageError, UsageError
from milepost.core.store.files import writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.lock import RunLock
from milepost.core.store.names import check_run_name
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.validation import Count, Seconds, parse_record

_FOLDER_NAME = ".sweeps"  # No run's name begins with a dot.
_RECORD_NAME = "sweep.json"

# A trial is `stopped` if its launch was killed, or could not begin. The sweep's command launches it again.
State = Literal["waiting", "running", "stopped", "paused", "completed", "failed"]


@dataclass(frozen=True)
class Origin:
    """The checkpoint that the trials fork from. `request` is what the user typed, such as `a@best`."""

    run: str
    uid: str
    step: Count
    request: str
    checkpoint: str  # Relative to the root, if it lies below that.


@dataclass(frozen=True)
class Score:
    step: Count
    value: float


@dataclass(frozen=True)
class Trial:
    name: str  # That of its run.
    values: dict[str, str]  # As they reach the command.
    state: State = "waiting"
    step: Count | None = None  # Where its last launch ended.
    score: Score | None = None  # Its last point of the sweep's metric, unless that is from before the fork.
    rungs: list[Score] = field(default_factory=list)  # Under halving, its score at each rung that it has reached.
    reason: str = ""  # Why it is failed or stopped.
    output: list[str] = field(default_factory=list)  # The last lines that it then printed.
    job: str | None = None  # While Slurm has it.

    @property
    def has_finite_score(self) -> bool:
        return self.score is not None and math.isfinite(self.score.value)


@dataclass(frozen=True)
class Sweep:
    name: str
    created: Seconds
    command: list[str]  # With its placeholders, and without its secrets.
    settings: dict[str, str]  # As typed: `0.01,0.003` or `1e-5..1e-2:log`.
    metric: str
    mode: Literal["min", "max"]
    origin: Origin | None = None
    halving: bool = False
    trials: list[Trial] = field(default_factory=list)  # In the order of their numbers.
    count: Count = 1  # How many trials the last command asked for.
    length: Count | None = None  # These two are the options of their names.
    run: str | None = None

    def loss(self, score: Score) -> float:
        """Lower is better, whatever the mode."""
        return score.value if self.mode == "min" else -score.value

    def ranked(self) -> list[Trial]:
        """Best first. A score counts only among trials that have got as far, and of equals the earlier wins."""

        def rank(trial: Trial) -> tuple[float, ...]:
            if trial.score is None or not trial.has_finite_score or trial.state == "failed":
                return (2,)
            if trial.state == "completed":
                return 0, self.loss(trial.score)
            return 1, -len(trial.rungs), self.loss(trial.score)

        return sorted(self.trials, key=rank)

    def best(self) -> Trial | None:
        return next((one for one in self.ranked() if one.has_finite_score and one.state != "failed"), None)

    def idle_settings(self) -> list[str]:
        """The keys that have made no difference: trials that differ only in one of them have the very same score."""
        scored = [trial for trial in self.trials if trial.has_finite_score and trial.state != "failed"]
        idle = []
        for key in self.settings:
            alike: dict[object, list[Score | None]] = defaultdict(list)
            for trial in scored:
                others = frozenset(item for item in trial.values.items() if item[0] != key)
                first_score = trial.rungs[0] if trial.rungs else trial.score
                alike[others].append(first_score)
            compared = [scores for scores in alike.values() if len(scores) > 1]
            if compared and all(len(set(scores)) == 1 for scores in compared):
                idle.append(key)
        return idle

    @classmethod
    def from_record(cls, record: Any, where: object) -> Self:
        sweep = parse_record(record, cls, where)
        for trial in sweep.trials:
            try:
                check_run_name(trial.name)
            except UsageError as error:
                raise DamageError(f"{where} is damaged: {error}") from None
            if trial.values.keys() != sweep.settings.keys():
                raise DamageError(f"{where} is damaged: the trial {trial.name!r} has other settings than its sweep")
        return sweep


@dataclass(frozen=True)
class TrialNote:
    """What only a trial's own process can find out."""

    length: Count | None = None  # The step at which its loop expects to end.
    refusal: str = ""  # Why no trial of this command can work.


def rung_step(first: int, length: int, share: float) -> int:
    """A trial is scored, and paused, at its first point from this step on."""
    return first + max(math.ceil((length - first) * share), 1)


class SweepFolder:
    def __init__(self, root: Path, name: str) -> None:
        self.root = Path(os.path.abspath(root))
        self.name = check_run_name(name)
        self.path = self.root / _FOLDER_NAME / name
        self.record_path = self.path / _RECORD_NAME
        self.lock = RunLock(self.path / "lock")  # The command that drives the sweep holds it.

    def exists(self) -> bool:
        return self.record_path.is_file()

    def stored(self) -> Sweep:
        return Sweep.from_record(read_record(self.record_path), self.record_path)

    def read(self) -> Sweep:
        """As it is now: a trial whose driver was killed is `stopped`, which the record could not say."""
        is_driven = self.lock.is_held()
        sweep = self.stored()
        if is_driven:
            return sweep
        return replace(sweep, trials=[self._undriven(trial) for trial in sweep.trials])

    def write(self, sweep: Sweep) -> None:
        with writing(self.record_path):
            self.lock.confirm()
            write_record(self.record_path, msgspec.to_builtins(sweep))

    def removal_command(self) -> str:
        """What removes its trials. Other runs may have such names too, and even the parent may."""
        trials = [f"{glob.escape(self.name)}-*", "--where", f"group={self.name}"]
        return shlex.join(["milepost", "rm", *trials, "--root", str(self.root)])

    def note_path(self, trial: str) -> Path:
        return self.path / "notes" / f"{trial}.json"

    def note(self, trial: str) -> TrialNote:
        path = self.note_path(trial)
        try:
            return parse_record(read_record(path), TrialNote, path)
        except FileNotFoundError:
            return TrialNote()

    def write_note(self, trial: str, note: TrialNote) -> None:
        path = self.note_path(trial)
        with writing(path):
            path.parent.mkdir(exist_ok=True)
        write_record(path, dataclasses.asdict(note))

    def _undriven(self, trial: Trial) -> Trial:
        if trial.state != "running" or RunFolder(self.root / trial.name).lock.is_held():
            return trial
        return replace(trial, state="stopped")


def sweep_names(root: Path) -> list[str]:
    return sorted(path.parent.name for path in (root / _FOLDER_NAME).glob(f"[!.]*/{_RECORD_NAME}"))
