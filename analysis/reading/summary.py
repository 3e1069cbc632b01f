"""What there is to say about a run: briefly for a list, and in full."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from milepost.analysis.reading.media import kind_shown
from milepost.analysis.reading.run import PlacedCurves, Run
from milepost.core.errors import DamageWarning, MilepostError, UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import Labels
from milepost.core.store.names import own_losses_first
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.records import UNCHECKED, AttemptRecord, JournalId, Manifest, Retention
from milepost.core.store.retention import ranked, scores_of
from milepost.core.store.skimming import AttemptBrief, attempts_up_to, skim, skim_link
from milepost.core.store.verdicts import Link, is_exact, resume_verdicts, run_verdict

UNREADABLE = "UNREADABLE"
# Where a run lacks one of these labels, its config key of that name stands in, in columns and in conditions.
TEXT_LABELS = ("project", "group", "notes")
FIELDS = (
    *("name", "status", "step", "result", "experiment", "created", "attempts", "verdict", "incidents"),
    *("tags", *TEXT_LABELS, "parent", "error"),
)
CONFIG_PREFIX = "config."  # Before a config key that has the name of a field.
_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "last": lambda values: values[-1],
    "min": np.fmin.reduce,
    "max": np.fmax.reduce,
}

# All but the first two come of valid JSON of the wrong shape.
DAMAGE = (MilepostError, OSError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(eq=False)  # Nothing changes one, but a frozen class takes four times as long to make.
class Summary:
    """A row of the runs table, which reads nothing twice. An UNREADABLE run has only its name and the `error`."""

    name: str
    run: Run
    status: str
    step: int | None = None
    result: Any = None
    experiment: str | None = None
    created: float | None = None
    incidents: int | None = None
    tags: tuple[str, ...] = ()
    notes: str | None = None
    group: str | None = None
    project: str | None = None
    error: str | None = None
    manifest: Manifest | None = None
    newest: AttemptRecord | AttemptBrief | None = None
    labelling: Mapping[str, Any] = field(default_factory=dict)  # Of the config, at least the `TEXT_LABELS`.
    counted: int | None = None  # The attempts, unless that is left until they are asked for.
    _statistics: dict[str, float | None] = field(default_factory=dict, init=False)

    @cached_property
    def attempts(self) -> int | None:
        if isinstance(self.newest, AttemptBrief) and isinstance(self.run._source, RunFolder):
            with suppress(OSError):
                return attempts_up_to(self.run._source, self.newest.number)
        return self.counted

    @cached_property
    def verdict(self) -> str | None:
        """None if the run never resumed. It takes older records, so they are read only when it is asked for."""
        newest = self.newest
        if self.manifest is None or newest is None or newest.base is None:
            return None
        if isinstance(newest, AttemptBrief) and newest.format == 1 and self.manifest.parent is None:
            return UNCHECKED  # Format 1 had no verdicts.
        return run_verdict(_with_its_bases(self.run, newest))

    @cached_property
    def parent(self) -> str | None:
        """As `NAME@STEP`. It takes the parent's manifest, or all of them, to tell what that is called by now."""
        if self.manifest is None or self.manifest.parent is None:
            return None
        parent = self.manifest.parent
        name = None
        with suppress(*DAMAGE):
            name = self.run._source.name_now(parent)
        return f"{name or parent.name}@{parent.step}"

    @cached_property
    def leaves(self) -> dict[str, Any]:
        if self.newest is not None:
            with passing_over_damage(self.name):
                return flatten(redact_data(self.newest.config))  # Format 1 let more secrets through.
        return {}

    @cached_property
    def metrics(self) -> list[str]:
        with suppress(*DAMAGE):
            return self.run.metrics
        return []

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The `leaves` without those that only name or label the run, and that `mv`, `tag` and `note` leave behind."""
        labelling = {"name", "tags"}
        if self.newest is None:
            return {}
        free = set(self.newest.free_keys)
        if labelling <= free:  # As in a trainer's config, where these are free unless they are the script's own.
            labelling |= free.intersection(TEXT_LABELS)
        return {key: value for key, value in self.leaves.items() if key not in labelling}

    def field_value(self, name: str) -> Any:
        """One of `FIELDS`."""
        value = getattr(self, name)
        if value is None and name in TEXT_LABELS and self.labelling.get(name) is not None:
            return self.settings.get(name)
        return value

    def statistic(self, column: str) -> float | None:
        """The value of `METRIC`, `METRIC:last`, `METRIC:min` or `METRIC:max`, if the run has such points."""
        if column not in self._statistics:
            self._statistics[column] = self._read_statistic(column)
        return self._statistics[column]

    def _read_statistic(self, column: str) -> float | None:
        if self.error:
            return None
        metric, statistic = split_statistic(column)
        with passing_over_damage(self.name):
            values = self.run._source.curve(metric).values
            if len(values):
                return float(_STATISTICS[statistic](values))
        return None


def split_statistic(column: str) -> tuple[str, str]:
    metric, colon, statistic = column.rpartition(":")
    if colon and statistic in _STATISTICS:
        return metric, statistic
    return column, "last"


def summarize(name: str, run: Run) -> Summary:
    """Never fails on account of the run's files, so that one damaged run does not hide the others."""
    try:
        if isinstance(run._source, RunFolder):
            skimmed = skim(run._source)
            if skimmed is not None:
                return _summary(name, run, *skimmed)
        return _read_in_full(name, run)
    except DAMAGE as error:
        return Summary(name, run, UNREADABLE, error=damage_reason(error))


@contextmanager
def passing_over_damage(name: str) -> Iterator[None]:
    """Leave a run that cannot be read out of work on many runs, with a warning."""
    try:
        yield
    except UsageError:
        raise
    except DAMAGE as error:
        warn_unreadable(name, damage_reason(error))


def _read_in_full(name: str, run: Run) -> Summary:
    source = run._source
    manifest = source.manifest()
    newest, attempts = source.newest_attempt()
    labels = source.label_log(newest).labels
    if newest.step is not None:
        step = newest.step
    elif isinstance(source, RunFolder):
        step = source.step_of(newest, quick=True)
    else:
        step = run.step
    # The list of source files is most of a record, and thousands of summaries would hold on to it.
    return _summary(name, run, manifest, dataclasses.replace(newest, code={}), step, labels, newest.config, attempts)


def _summary(
    name: str,
    run: Run,
    manifest: Manifest,
    newest: AttemptRecord | AttemptBrief,
    step: int,
    labels: Labels,
    labelling: Mapping[str, Any],
    attempts: int | None = None,
) -> Summary:
    return Summary(
        name,
        run,
        newest.status,
        step=step,
        result=newest.result,
        experiment=manifest.experiment,
        created=float(manifest.created),
        incidents=len(newest.incidents),
        tags=labels.tags,
        notes=labels.notes,
        group=labels.group,
        project=labels.project,
        manifest=manifest,
        newest=newest,
        labelling=labelling,
        counted=attempts,
    )


def _with_its_bases(run: Run, newest: AttemptRecord | Link) -> Sequence[AttemptRecord | Link]:
    """At least the attempts that `newest` builds on, oldest first, as far as they can be read."""
    source = run._source
    attempts = [newest]
    with suppress(*DAMAGE):
        if not isinstance(source, RunFolder):
            return source.attempts()
        while attempts[-1].base is not None:
            number = attempts[-1].base.attempt
            earlier = skim_link(source, number) or source.read_attempt(number)
            if earlier is None:
                break
            attempts.append(earlier)
    return attempts[::-1]


def warn_unreadable(name: str, reason: str) -> None:
    warnings.warn(f"cannot read run {name!r}: {reason}", DamageWarning, stacklevel=2)


def damage_reason(error: Exception) -> str:
    if isinstance(error, MilepostError | OSError):
        return str(error)
    return f"its records are damaged: {error!r}"


def describe(run: Run) -> dict[str, Any]:
    """Everything but the curves themselves, as plain data."""
    manifest = run._source.manifest()
    attempts = run.attempts
    newest = attempts[-1]
    step = run.step
    reached = [*(last_step(run, one) for one in attempts[:-1]), step]
    verdicts = resume_verdicts(attempts)
    labels = run._source.label_log(newest).labels
    parent = run.parent
    return {
        "name": run.name,
        "experiment": manifest.experiment,
        "status": newest.status,
        "step": step,
        "result": newest.result,
        "verdict": run_verdict(attempts),
        "created": manifest.created,
        "tags": list(labels.tags),
        "notes": labels.notes,
        "group": labels.group,
        "project": labels.project,
        "parent": parent and dataclasses.asdict(parent),
        "inputs": manifest.inputs,
        "attempts": [
            _describe_attempt(run, one, last, verdicts.get(one.number))
            for one, last in zip(attempts, reached, strict=True)
        ],
        "checkpoints": _describe_checkpoints(run, Retention(**newest.retention)),
        "best_metric": newest.retention.get("best_metric"),
        "artifacts": list(run.artifacts),
        "alerts": [vars(alert) for attempt in attempts for alert in attempt.alerts],
        "incidents": [{**vars(incident), "text": str(incident)} for incident in newest.incidents],
        "media": {
            name: {"kind": kind_shown(series[-1]), "step": series[-1].drawn_at, "count": len(series)}
            for name, series in run._source.media().items()
        },
        "metrics": {
            curve.name: {"last": float(curve.values[-1]), "step": int(curve.steps[-1]), "points": len(curve)}
            for curve in map(PlacedCurves(run).curve, sorted(run.metrics, key=own_losses_first))
            if len(curve)
        },
        "config": redact_data(newest.config),
    }


def maker_of(run: Run, attempt: AttemptRecord) -> str | None:
    """The run that a fork has inherited this attempt from. Only of its own parent can it tell the present name."""
    if not attempt.inherited_from:
        return attempt.inherited_from
    recorded = run._source.manifest().parent
    if recorded is None or recorded.name != attempt.inherited_from:
        return attempt.inherited_from
    return run._source.name_now(recorded) or recorded.name


def first_step(attempt: AttemptRecord) -> int:
    return attempt.base.step if attempt.base else 0


def last_step(run: Run, attempt: AttemptRecord) -> int:
    """An attempt that was killed never said where it stopped, so its points and checkpoints tell."""
    if attempt.step is not None:
        return attempt.step
    source = run._source
    journal = JournalId(attempt.number)
    if isinstance(source, RunFolder):
        return source.step_of(attempt)
    logged = []
    if journal in source.journals():
        logged = [int(source.points_in(journal, name).steps.max(initial=0)) for name in source.names_in(journal)]
    saved = [checkpoint.step for checkpoint in source.all_checkpoints() if checkpoint.attempt == attempt.number]
    return max([first_step(attempt), *logged, *saved])


def _describe_checkpoints(run: Run, policy: Retention) -> list[dict[str, Any]]:
    checkpoints = run.checkpoints
    pinned = run._source.pinned()
    scores = scores_of(run._source, policy.best_metric, checkpoints)
    best = ranked(checkpoints, scores, policy.best_mode)[:1]
    return [
        {
            "step": one.step,
            "attempt": one.attempt,
            "path": str(one.path),
            "pinned": one.position in pinned,
            "best": one in best,
            "score": scores.get(one.step),
        }
        for one in checkpoints
    ]


def _describe_attempt(run: Run, attempt: AttemptRecord, step: int, verdict: str | None) -> dict[str, Any]:
    return {
        "number": attempt.number,
        "status": attempt.status,
        "from_step": first_step(attempt),
        "to_step": step,
        "went_back": attempt.went_back,
        "started": attempt.started,
        "stopped": attempt.stopped,
        "host": attempt.host.get("hostname"),
        "verdict": verdict,
        "evidence": attempt.evidence,
        "exact": is_exact(attempt),
        "inexact": attempt.inexact,
        "strategies": attempt.strategies,
        "inherited_from": maker_of(run, attempt),
        "fail_trace": attempt.fail_trace,
    }
