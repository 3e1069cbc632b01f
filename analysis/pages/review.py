"""Reading what is worth a look in one run, so that its damage stays its own."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from milepost.analysis.pages import findings
from milepost.analysis.pages.advice import Advice, replay_advice, resume_advice
from milepost.analysis.pages.findings import Finding
from milepost.analysis.pages.history import History, Span, read_history
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import DAMAGE, UNREADABLE, Summary, damage_reason
from milepost.core.errors import DamageWarning
from milepost.core.store.volatile import is_volatile, volatile_patterns

MAX_FINDINGS = 12


@dataclass(frozen=True)
class Review:
    """An UNREADABLE run has only its summary."""

    summary: Summary
    history: History | None = None
    findings: list[tuple[Finding, Advice]] = field(default_factory=list)


def review(summary: Summary) -> Review:
    """Never fails on account of the run's files."""
    if summary.error is not None:
        return Review(summary)
    run = summary.run
    try:
        with collecting_damage() as damage:
            history = read_history(summary.name, run)
            found = _findings(run, history.spans)
        found += [Finding("damage", text, grave=True) for text in damage[: findings.MAX_OF_A_KIND]]
        found.sort(key=lambda finding: not finding.grave)
        more = found[MAX_FINDINGS:]
        if more:
            found[MAX_FINDINGS:] = [Finding("more", f"{len(more)} more findings are left out.")]
        return Review(summary, history, [(one, _advice(run, one)) for one in found])
    except DAMAGE as error:
        return Review(replace(summary, status=UNREADABLE, error=damage_reason(error)))


@contextmanager
def collecting_damage() -> Iterator[list[str]]:
    """Once the block has ended, the list has the text of each `DamageWarning` in it."""
    texts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DamageWarning)
        yield texts
    texts += dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, DamageWarning))


def _advice(run: Run, finding: Finding) -> Advice:
    if finding.kind in ("killed", "stopped"):
        return resume_advice(run) or Advice()
    if finding.step is None or finding.kind in ("transient", "open"):  # The branch has no trace of these.
        return Advice()
    return replay_advice(run, finding.step)


def _findings(run: Run, spans: list[Span]) -> list[Finding]:
    names = run.metrics
    attempts = [span.attempt for span in spans]
    numbers = {segment.attempt for segment in run._source.branch()}
    on_branch = [attempt for attempt in attempts if attempt.number in numbers]
    patterns = volatile_patterns(attempts)
    norms = [name for name in names if name.startswith("grad_norm") and not is_volatile(name, patterns)]
    # Every curve is read, one at a time, so damage shows here and not when all runs are drawn together.
    curves = (curve for curve in map(run.curve, names) if not is_volatile(curve.name, patterns))
    skips = {name: run.curve(name) for name in names if name in ("amp/skipped", "grad_clip/skipped_steps")}
    return [
        *findings.diverged_attempts(on_branch),
        *findings.bad_end(attempts[-1], spans[-1].last),
        *findings.incidents(attempts[-1].incidents),
        *findings.non_finite(curves),
        *findings.skipped_steps(skips),
        *findings.lost_work(attempts, {span.attempt.number: span.last for span in spans}),
        *findings.inexact_attempts(on_branch),
        *(spike for name in norms for spike in findings.spikes(run.curve(name))),
    ]
